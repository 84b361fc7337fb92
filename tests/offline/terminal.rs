//! Drives a command through a pseudo-terminal, as a person at a keyboard would. It uses nothing else of this test
//! crate, so that another can include it with `#[path]`.

use std::{
    fs::File,
    io::{Read, Write},
    process::{self, ExitStatus},
    thread,
    time::Duration,
};

use nix::{
    pty::{Winsize, openpty},
    sys::termios::{LocalFlags, tcgetattr},
};
use tokio::{
    process::{Child, Command},
    sync::watch,
    time::{interval, timeout},
};

pub const CTRL_C: &str = "\x03";

const PATIENCE: Duration = Duration::from_secs(120);
/// Wide enough that no question or fingerprint is wrapped.
const SIZE: Winsize = Winsize { ws_row: 50, ws_col: 250, ws_xpixel: 0, ws_ypixel: 0 };
const END_MARK: &str = "<the command has ended>";

pub struct Terminal {
    child: Child,
    keyboard: File,
    /// The command's end of the terminal. It is kept open, so that its settings can be read afterwards.
    device: File,
    written: watch::Receiver<Vec<u8>>,
    /// How much of the screen earlier calls of `expect` have passed.
    seen: usize,
}

impl Terminal {
    /// Starts the command with only the variables that it names, and with the terminal as its controlling one.
    pub fn start(command: &process::Command) -> Self {
        let pty = openpty(&SIZE, None).unwrap();
        // Unlike the originals, copies are not inherited by the children of other tests.
        let [keyboard, device] = [pty.master, pty.slave].map(|end| File::from(end.try_clone().unwrap()));
        let mut session = Command::new("setsid");
        session.args(["--ctty", "--wait"]).arg(command.get_program()).args(command.get_args());
        session.env_clear().env("TERM", "xterm");
        session.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
        if let Some(folder) = command.get_current_dir() {
            session.current_dir(folder);
        }
        let end = || device.try_clone().unwrap();
        let child = session.stdin(end()).stdout(end()).stderr(end()).kill_on_drop(true).spawn().unwrap();

        let (sender, written) = watch::channel(Vec::new());
        let (mut output, mut chunk) = (keyboard.try_clone().unwrap(), [0; 4096]);
        thread::spawn(move || {
            while let Ok(length @ 1..) = output.read(&mut chunk) {
                sender.send_modify(|all| all.extend(&chunk[..length]));
            }
        });
        Self { child, keyboard, device, written, seen: 0 }
    }

    /// All that has been shown, without escape sequences. A question is there once for each time it was redrawn.
    pub fn screen(&self) -> String {
        plain(&self.written.borrow())
    }

    /// Waits until `text` is shown after what was expected last.
    pub async fn expect(&mut self, text: &str) {
        let seen = self.seen;
        let find = |bytes: &[u8]| plain(bytes).get(seen..)?.find(text);
        let _late = timeout(PATIENCE, self.written.wait_for(|bytes| find(bytes).is_some())).await.is_err();
        let found = find(&self.written.borrow());
        self.seen += text.len() + found.unwrap_or_else(|| panic!("no {text:?} in:\n{}", self.screen()));
    }

    /// Waits for `question`, and types `line` and Enter.
    pub async fn answer(&mut self, question: &str, line: &str) {
        self.expect(question).await;
        self.press(&format!("{line}\r")).await;
    }

    /// Types keys once the command reads single ones. Until then the terminal itself would echo them.
    pub async fn press(&mut self, keys: &str) {
        let reads_keys = async {
            let mut looks = interval(Duration::from_millis(5));
            while self.has(LocalFlags::ICANON) {
                looks.tick().await;
            }
        };
        assert!(timeout(PATIENCE, reads_keys).await.is_ok(), "nothing is asked in:\n{}", self.screen());
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for the command to end, and checks that it has left the terminal fit for a shell.
    pub async fn finish(&mut self) -> ExitStatus {
        let status = timeout(PATIENCE, self.child.wait()).await;
        let status =
            status.unwrap_or_else(|_| panic!("the command goes on after:\n{}", self.screen())).unwrap();
        self.device.write_all(END_MARK.as_bytes()).unwrap();
        self.expect(END_MARK).await;

        assert!(
            self.has(LocalFlags::ECHO | LocalFlags::ICANON | LocalFlags::ISIG),
            "the terminal is left raw"
        );
        let written = String::from_utf8_lossy(&self.written.borrow()).into_owned();
        assert!(written.rfind("\x1b[?25l") <= written.rfind("\x1b[?25h"), "the cursor is left hidden");
        status
    }

    fn has(&self, flags: LocalFlags) -> bool {
        tcgetattr(&self.device).unwrap().local_flags.contains(flags)
    }
}

fn plain(bytes: &[u8]) -> String {
    console::strip_ansi_codes(&String::from_utf8_lossy(bytes)).replace('\r', "")
}
