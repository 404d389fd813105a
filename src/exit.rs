//! From an error to a message and an exit status.

use std::fmt;
use std::io::{self, ErrorKind};

use nwm_kernels::EngineFailure;

use crate::{launch, log};

/// Shows the error, and returns its status.
pub fn report(error: &anyhow::Error) -> u8 {
    if !error.is::<Signalled>() {
        log::to_stderr(&format!("error: {error:#}"));
        launch::tell_torchrun(&format!("{error:#}"));
    }
    status(error)
}

pub fn status(error: &anyhow::Error) -> u8 {
    match error.downcast_ref() {
        Some(Signalled(signal)) => 128 + signal,
        None => 1 + u8::from(is_bad_input(error)),
    }
}

/// The run has saved and stopped, as this signal asked.
#[derive(Debug)]
pub struct Signalled(pub u8);

impl fmt::Display for Signalled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "stopped by signal {}", self.0)
    }
}

/// Marks an error that the user's input did not cause.
#[derive(Debug)]
pub struct Failure(pub String);

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Failure {}

/// Nearly every error that this program raises is about its input. The others are marked, or come from the system.
fn is_bad_input(error: &anyhow::Error) -> bool {
    use ErrorKind::*;
    let about_a_path = |error: &io::Error| {
        matches!(
            error.kind(),
            NotFound
                | NotADirectory
                | IsADirectory
                | AlreadyExists
                | DirectoryNotEmpty
                | PermissionDenied
                | ReadOnlyFilesystem
                | InvalidFilename
                | InvalidInput
                | InvalidData
                | UnexpectedEof
        )
    };
    let mut from_the_system = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    !error.is::<Failure>() && !error.is::<EngineFailure>() && from_the_system.all(about_a_path)
}
