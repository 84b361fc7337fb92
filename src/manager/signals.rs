//! The signals that ask a process to end.

#[cfg(unix)]
use tokio::signal::unix::{Signal, SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{CtrlC, CtrlClose, ctrl_c, ctrl_close};

#[cfg(unix)]
pub(crate) struct Signals(Signal, Signal);
#[cfg(windows)]
pub(crate) struct Signals(CtrlClose, CtrlC);

impl Signals {
    /// From this call on, the signals no longer end the process by themselves.
    pub fn listen() -> std::io::Result<Self> {
        #[cfg(unix)]
        return Ok(Self(signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?));
        #[cfg(windows)]
        return Ok(Self(ctrl_close()?, ctrl_c()?));
    }

    pub async fn next(&mut self) {
        tokio::select! {
            _ = self.0.recv() => {}
            _ = self.1.recv() => {}
        }
    }
}
