//! The block daemon by itself, as this crate's tests run it. `aenv` has it built in.

use std::process::ExitCode;

fn main() -> ExitCode {
    let arguments: Vec<_> = std::env::args_os().skip(1).collect();
    let outcome = match arguments.as_slice() {
        [dir] if !dir.as_encoded_bytes().starts_with(b"-") => {
            aenv_ublkd::run(dir.as_ref()).map_err(|error| error.to_string())
        }
        _ => Err("usage: aenv-ublkd DIR".into()),
    };
    let Err(message) = outcome else { return ExitCode::SUCCESS };
    eprintln!("{message}");
    ExitCode::FAILURE
}
