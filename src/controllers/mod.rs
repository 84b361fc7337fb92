//! The controllers. Each reads its object live, has pure code decide, acts, and writes status once on the way out.
//!
//! [`cluster`], [`machine`], [`pool`] and [`template`] never import one another: they meet only in Kubernetes objects
//! and in `shared`. `runtime` knows all four, and feeds them from watches. [`Context`] and the `reconcile` functions
//! need no watch, so tests can call them pass by pass.

pub mod cluster;
pub mod machine;
pub mod pool;
mod released;
mod runtime;
mod shared;
pub mod template;

#[doc(hidden)]
#[deprecated]
pub use self::released::failures;
pub use self::{
    runtime::{run, triggers},
    shared::{
        Caches, Context, Error, Next, Options, PortProbe, Result, SecretName, Writers,
        credentials::from_secret as credentials_from_secret, objects::key,
    },
};
