//! Paths that release 0.1 made public and that have since changed. They keep working, and nothing in capve uses them.

pub mod failures {
    pub use crate::remediation::{list, pause};
}
