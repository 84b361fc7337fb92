//! The questions of `capve setup --apply`, through a pseudo-terminal.

use std::process::Command;

use pve_sim::{ROOT_PASSWORD, Version, World};

use crate::{
    setup::{CAPVE, Proxmox, TOKEN},
    terminal::{CTRL_C, Terminal},
};

const CODE: &str = "492817";

async fn with_second_factor() -> Proxmox {
    let mut world = World::homelab(Version::V9);
    world.users[0].totp = Some(CODE.into());
    Proxmox::start(world).await
}

fn setup() -> Terminal {
    Terminal::start(Command::new(CAPVE).args(["setup", "--apply"]))
}

/// Each question, and the answer that leads on.
fn dialogue(proxmox: &Proxmox) -> [(&'static str, String); 5] {
    [
        ("Proxmox host:", proxmox.server.addr().to_string()),
        ("Is it the same?", "y".into()),
        ("Password of root@pam:", ROOT_PASSWORD.into()),
        ("Second factor", CODE.into()),
        ("Go ahead?", String::new()),
    ]
}

#[tokio::test]
async fn mistakes_are_asked_again_and_the_variables_can_be_evaluated() {
    let proxmox = with_second_factor().await;
    let script = r#"eval "$("$0" setup --apply)" && "$0" doctor"#;
    let mut terminal = Terminal::start(Command::new("/bin/sh").args(["-c", script, CAPVE]));

    terminal.answer("Proxmox host:", "two words").await;
    terminal.expect("must be one host").await;
    terminal.answer("Proxmox host:", &proxmox.server.addr().to_string()).await;
    terminal.expect(proxmox.server.fingerprint()).await;
    terminal.answer("Is it the same?", "y").await;
    terminal.answer("Password of root@pam:", "hunter2").await;
    terminal.expect("refused the password of root@pam").await;
    terminal.answer("Password of root@pam:", ROOT_PASSWORD).await;
    terminal.answer("Second factor", "730519").await;
    terminal.expect("refused the second factor").await;
    terminal.answer("Second factor", CODE).await;
    terminal.expect("the API token capve@pve!capi").await;
    terminal.answer("Go ahead?", "").await;
    terminal.expect("accepts the token capve@pve!capi").await;

    assert!(terminal.finish().await.success(), "{}", terminal.screen());
    let screen = terminal.screen();
    for secret in ["hunter2", ROOT_PASSWORD, CODE, &proxmox.sim.token(TOKEN).unwrap().secret] {
        assert!(!screen.contains(secret), "{screen}");
    }
}

#[tokio::test]
async fn a_fingerprint_that_is_not_confirmed_gets_no_request() {
    let proxmox = with_second_factor().await;
    for answer in ["n", ""] {
        let mut command = Command::new(CAPVE);
        command.args(["setup", "--apply", "--host", &proxmox.server.url()]);
        let mut terminal = Terminal::start(command.env("PROXMOX_PASSWORD", ROOT_PASSWORD));
        terminal.answer("Is it the same?", answer).await;
        terminal.expect("no password was sent").await;
        assert_eq!(terminal.finish().await.code(), Some(2));
    }
    assert_eq!(proxmox.sim.calls(), []);
}

#[tokio::test]
async fn three_wrong_passwords_end_the_command() {
    let (proxmox, mut terminal) = (with_second_factor().await, setup());
    for (question, answer) in &dialogue(&proxmox)[..2] {
        terminal.answer(question, answer).await;
    }
    for wrong in ["", "hunter2", "hunter3"] {
        terminal.answer("Password of root@pam:", wrong).await;
        terminal.expect("refused the password").await;
    }
    assert_eq!(terminal.finish().await.code(), Some(2));
}

#[tokio::test]
async fn ctrl_c_at_any_question_changes_nothing_and_the_next_run_works() {
    let proxmox = with_second_factor().await;
    let dialogue = dialogue(&proxmox);
    for answered in 0..=dialogue.len() {
        assert_eq!(proxmox.changes(), [] as [String; 0]);
        let mut terminal = setup();
        for (question, answer) in &dialogue[..answered] {
            terminal.answer(question, answer).await;
        }
        let Some((question, _)) = dialogue.get(answered) else {
            terminal.expect("export PROXMOX_TOKEN='capve@pve!capi'").await;
            return assert!(terminal.finish().await.success());
        };
        terminal.expect(question).await;
        terminal.press(CTRL_C).await;
        assert_eq!(terminal.finish().await.code(), Some(130), "{question}");
    }
}

#[tokio::test]
async fn with_yes_a_terminal_is_asked_nothing() {
    let proxmox = with_second_factor().await;
    let arguments = ["setup", "--apply", "--yes", "--host", &proxmox.server.url()];
    let mut terminal =
        Terminal::start(Command::new(CAPVE).args(arguments).env("PROXMOX_PASSWORD", ROOT_PASSWORD));
    terminal.expect("give --fingerprint").await;
    assert_eq!(terminal.finish().await.code(), Some(2));
    assert_eq!(proxmox.sim.calls(), []);
}
