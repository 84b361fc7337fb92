//! The arguments of the data's own commands. Any of them may be a password, and shells, sudo and cloud-init all
//! repeat a command in shapes of their own.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Programs that take no secret as a bare argument, and whose arguments explain failures.
const WELL_KNOWN: &str = "apt apt-get apt-mark cat cd chmod chown cp crictl ctr dnf install ip k0s k3s kubeadm kubectl \
    ln mkdir modprobe mount mv rke2 rm swapoff sysctl systemctl tar touch yum zypper \
    break case exit for return set";
/// Words that come before the program.
const LEAD_INS: &str = "! do elif else env exec export if nohup sudo then time until while";
const MAX_ARGUMENTS: usize = 4096;
/// A shorter argument is masked only right after its program, since it may as well be a word of the message.
const MIN_DISTANT: usize = 6;

/// Each program's arguments, by the program's name.
#[derive(Default)]
pub(super) struct Arguments {
    by_program: BTreeMap<String, BTreeSet<String>>,
    /// The values of variables, and the arguments of the user's own scripts, that are not plainly something else.
    pub opaque: BTreeSet<String>,
}

impl Arguments {
    /// Reads `runcmd`, `bootcmd` and the scripts among the data's files.
    pub fn find(lines: &[String]) -> Self {
        let (mut arguments, mut in_commands, mut count) = (Self::default(), false, 0);
        for line in lines {
            if regex!(r"^(runcmd|bootcmd):|^ *#!").is_match(line) {
                in_commands = true;
            } else if regex!(r"^[a-z_]+:|^[ -]*path: ").is_match(line) {
                in_commands = false;
            } else if in_commands && count < MAX_ARGUMENTS {
                count += commands_in(line).iter().map(|words| arguments.add(words)).sum::<usize>();
            }
        }
        arguments
    }

    /// Gives the number of arguments added.
    fn add(&mut self, words: &[String]) -> usize {
        let is_in = |list: &str, word: &str| list.split(' ').any(|listed| listed == word);
        let lead = words.iter().take_while(|word| is_in(LEAD_INS, word) || word.contains('=')).count();
        let values = words[..lead].iter().filter_map(|word| Some(word.split_once('=')?.1));
        self.opaque.extend(values.filter(|value| is_opaque(value)).map(str::to_owned));
        let mut words = words[lead..].iter();
        let Some(program) = words.next().filter(|program| !is_in(WELL_KNOWN, name_of(program))) else {
            return 0;
        };
        let words: Vec<_> =
            words.flat_map(|word| word.split(' ')).take(MAX_ARGUMENTS).map(str::to_owned).collect();
        if program.contains('/') {
            self.opaque.extend(words.iter().filter(|word| is_opaque(word)).cloned());
        }
        self.by_program.entry(name_of(program).to_owned()).or_default().extend(words.iter().cloned());
        words.len()
    }

    /// Where `text` has the arguments of a program after that program.
    pub fn ranges(&self, text: &str) -> Vec<Range<usize>> {
        let (mut ranges, mut programs, mut is_next) = (Vec::new(), Vec::<&BTreeSet<String>>::new(), false);
        for word in regex!(r#"[^\s"'\[\]]+"#).find_iter(text).filter(|word| word.as_str() != ",") {
            let bare = word.as_str().trim_end_matches([',', ';', ')', ':', '.']);
            let is_argument =
                programs.iter().any(|known| known.contains(word.as_str()) || known.contains(bare));
            // A word that the shell or jinja has expanded may stand between them.
            if is_argument && (is_next || bare.len() >= MIN_DISTANT) {
                ranges.push(word.range());
            } else {
                let program = self.by_program.get(name_of(word.as_str()));
                is_next = program.is_some();
                programs.extend(
                    program.filter(|known| !programs.iter().any(|other| std::ptr::eq(*other, *known))),
                );
            }
        }
        ranges
    }
}

/// Is it neither a word, a flag, an expansion, a path, a host or a version, nor the name of a usual package?
fn is_opaque(word: &str) -> bool {
    let plain = regex!(
        r"(?x) ^( .{0,7} | [a-z]+ | [-<>].* | .*[/${\ ].* | [a-z0-9-]+(\.[a-z0-9*-]+)+(:[0-9]+)? | ds\..*
        | (kube|cri-|containerd).* | [a-z-]+-(agent|common|plane|system|tools|utils) )$"
    );
    !plain.is_match(word)
}

fn name_of(program: &str) -> &str {
    program.rsplit(['/', '=', '>', '$', '+']).next().unwrap_or_default()
}

/// The words of each command on a line of YAML or of a script, without their quotes.
fn commands_in(line: &str) -> Vec<Vec<String>> {
    let line = line.trim().trim_start_matches("- ");
    let line = match line.as_bytes() {
        [b'#', ..] => String::new(),
        [b'"', .., b'"'] => line[1..line.len() - 1].replace("\\\"", "\""),
        [b'\'', .., b'\''] => line[1..line.len() - 1].replace("''", "'"),
        [b'[', next, .., b']'] if !b" [".contains(next) => line[1..line.len() - 1].replace(", ", " "),
        _ => line.to_owned(),
    };
    // A substitution is one word of its command, and a command of its own.
    let substitution = regex!(r"\$\(([^()]*)\)");
    let inner: String = substitution.captures_iter(&line).map(|found| format!("; {}", &found[1])).collect();
    let line = substitution.replace_all(&line, "$$_").into_owned() + &inner;
    let tokens: Vec<_> = regex!(r#"(?:"[^"]*"|'[^']*'|[^\s"';|&()])+|[;|&()]"#).find_iter(&line).collect();
    let commands = tokens.split(|token| ";|&()".contains(token.as_str()));
    commands.map(|words| words.iter().map(|word| word.as_str().replace(['"', '\''], "")).collect()).collect()
}
