//! The value of `--chmod`: octal, or symbolic as `u=rwX,go-w` is.

use std::str::FromStr;

const ALL: u32 = 0o7777;

#[derive(Clone, Debug)]
pub struct Chmod(Vec<Clause>);

#[derive(Clone, Debug)]
enum Clause {
    Exactly(u32),
    /// The bits that it concerns, one of `+-=`, and the letters after that.
    Symbolic(u32, char, String),
}

impl FromStr for Chmod {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = || format!("the mode {text:?} is neither octal, as 0755 is, nor as in u=rwX,go+r");
        if text.starts_with(|c: char| c.is_ascii_digit()) {
            let mode = u32::from_str_radix(text, 8).ok().filter(|mode| *mode <= ALL);
            return Ok(Self(vec![Clause::Exactly(mode.ok_or_else(invalid)?)]));
        }
        let mut clauses = Vec::new();
        for part in text.split(',') {
            let (who, actions) = part.split_at(part.find(['+', '-', '=']).ok_or_else(invalid)?);
            let class = |c| "ugoa".find(c).map(|index| [0o4700, 0o2070, 0o1007, ALL][index]);
            let who = who.chars().try_fold(0, |who, c| Some(who | class(c)?)).ok_or_else(invalid)?;
            let operators = actions.chars().filter(|c| "+-=".contains(*c));
            for (operator, letters) in operators.zip(actions.split(['+', '-', '=']).skip(1)) {
                if !letters.chars().all(|c| "rwxXstugo".contains(c)) {
                    return Err(invalid());
                }
                clauses.push(Clause::Symbolic(if who == 0 { ALL } else { who }, operator, letters.into()));
            }
        }
        Ok(Self(clauses))
    }
}

impl Chmod {
    /// The mode that a file has afterwards.
    pub fn apply(&self, mode: u32, is_directory: bool) -> u32 {
        self.0.iter().fold(mode & ALL, |mode, clause| {
            let (who, operator, letters) = match clause {
                Clause::Exactly(mode) => return *mode,
                Clause::Symbolic(who, operator, letters) => (who, operator, letters),
            };
            let bits = |letter| match letter {
                'r' => 0o444,
                'w' => 0o222,
                'X' if !is_directory && mode & 0o111 == 0 => 0,
                'x' | 'X' => 0o111,
                's' => 0o6000,
                't' => 0o1000,
                'u' => (mode >> 6 & 7) * 0o111,
                'g' => (mode >> 3 & 7) * 0o111,
                _ => (mode & 7) * 0o111,
            };
            let bits = letters.chars().fold(0, |all, letter| all | bits(letter)) & who;
            match operator {
                '+' => mode | bits,
                '-' => mode & !bits,
                _ => mode & !who | bits,
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn modes_change_as_under_chmod() {
        for (text, before, is_directory, after) in [
            ("0640", 0o777, false, 0o640),
            ("+x", 0o644, false, 0o755),
            ("u=rwX,go=rX", 0o600, false, 0o644),
            ("u=rwX,go=rX", 0o600, true, 0o755),
            ("g=u,o-r+t", 0o744, true, 0o1770),
            ("u+s,go=", 0o755, false, 0o4700),
        ] {
            assert_eq!(text.parse::<Chmod>().unwrap().apply(before, is_directory), after, "{text}");
        }
        for text in ["", "8", "10000", "rw", "z+x", "u+q", "u+x,"] {
            assert!(text.parse::<Chmod>().is_err(), "{text}");
        }
    }
}
