//! The local terminal: its modes and size, if standard input is one, and what is safe to show on it.

use std::io::{self, IsTerminal};

use aenv_protocol::envd::process::{Pty, pty::Size};
use rustix::termios::{self, LocalModes, OptionalActions, Termios};

/// The terminal's settings from before a change, which come back on drop.
pub(super) struct Mode(Termios);

impl Mode {
    /// Every key goes to the reader as it is typed, Ctrl-C included.
    pub(super) fn raw() -> io::Result<Option<Self>> {
        Self::enter(Termios::make_raw)
    }

    /// Typing shows nothing but the newline.
    pub(super) fn hidden_input() -> io::Result<Option<Self>> {
        Self::enter(|settings| {
            settings.local_modes.remove(LocalModes::ECHO);
            settings.local_modes.insert(LocalModes::ECHONL);
        })
    }

    fn enter(change: impl FnOnce(&mut Termios)) -> io::Result<Option<Self>> {
        if !io::stdin().is_terminal() {
            return Ok(None);
        }
        let original = termios::tcgetattr(io::stdin())?;
        let mut settings = original.clone();
        change(&mut settings);
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &settings)?;
        Ok(Some(Self(original)))
    }
}

impl Drop for Mode {
    fn drop(&mut self) {
        // This fails only if the terminal is gone.
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Columns and rows, or the customary 80 by 24 where they are unknown.
pub(super) fn size() -> Pty {
    let (cols, rows) = match termios::tcgetwinsize(io::stdin()) {
        Ok(size) if size.ws_col > 0 && size.ws_row > 0 => (size.ws_col.into(), size.ws_row.into()),
        _ => (80, 24),
    };
    Pty { size: Some(Size { cols, rows }) }
}

/// A guest wrote it, and must not drive the terminal.
pub(super) fn printable(text: &str) -> String {
    let mut shown = String::new();
    let mut rest = text.chars().peekable();
    while let Some(c) = rest.next() {
        if c == '\x1b' && rest.next_if_eq(&'[').is_some() {
            rest.find(|c| ('@'..='~').contains(c));
        } else if !c.is_control() || matches!(c, '\t' | '\n') {
            shown.push(c);
        }
    }
    shown
}

#[cfg(test)]
mod tests {
    #[test]
    fn guest_cannot_drive_the_terminal() {
        assert_eq!(super::printable("\x1b[1;31mred\x1b[0m\t\x1b]0;title\x07\u{9b}"), "red\t]0;title");
    }
}
