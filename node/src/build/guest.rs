//! A build's running guest, and running programs in it.

use std::sync::Arc;

use aenv_protocol::envd::filesystem::FileType;
use aenv_statemachine::SandboxId;

use super::{BuildError, log::Lines};
use crate::executor::{
    Vm,
    envd::{Envd, Happening, Program, Running},
};

/// Well below what Linux lets a program be started with.
const LARGEST_BATCH: usize = 96 << 10;

pub(super) struct Guest {
    pub(super) sandbox: SandboxId,
    pub(super) vm: Arc<Vm>,
    pub(super) envd: Envd,
}

impl Guest {
    /// Runs a program to its end. The error says how it ended, or why it did not start.
    pub(super) async fn run(&self, program: Program, each_line: impl FnMut(String)) -> Result<(), String> {
        follow(self.envd.start(program).await.map_err(|error| error.to_string())?, each_line).await
    }

    pub(super) async fn has_shell(&mut self) -> Result<bool, BuildError> {
        Ok(self.envd.kind("/bin/sh").await? == Some(FileType::File))
    }

    /// Runs a script of ours as root. Whatever a user wrote goes in `args`, and so stays text.
    pub(super) async fn script(&self, doing: &str, script: &str, args: &[&str]) -> Result<(), BuildError> {
        let args = ["/bin/sh", "-ec", script, "sh"].iter().chain(args).map(|&arg| arg.into()).collect();
        let program =
            Program { args, user: Some("root".into()), cwd: Some("/".into()), ..Program::default() };
        let mut last = String::new();
        let ended = self.run(program, |line| last = line).await;
        ended.map_err(|how| if last.is_empty() { how } else { last }).map_err(BuildError::guest(doing))
    }

    /// Runs a script as often as it takes to give it all `items`, each time after `first`.
    pub(super) async fn script_for_each<const N: usize>(
        &self,
        doing: &str,
        script: &str,
        first: &[&str],
        items: &[[String; N]],
    ) -> Result<(), BuildError> {
        let (mut args, mut size) = (first.to_vec(), 0);
        for (index, item) in items.iter().enumerate() {
            args.extend(item.iter().map(String::as_str));
            size += item.iter().map(|arg| arg.len() + 16).sum::<usize>();
            if size > LARGEST_BATCH || index + 1 == items.len() {
                self.script(doing, script, &args).await?;
                (args, size) = (first.to_vec(), 0);
            }
        }
        Ok(())
    }
}

pub(super) async fn follow(mut running: Running, mut each_line: impl FnMut(String)) -> Result<(), String> {
    let [mut stdout, mut stderr] = [Lines::default(), Lines::default()];
    let ended = loop {
        match running.next().await {
            Ok(Happening::Started) => {}
            Ok(Happening::Stdout(bytes)) => stdout.push(&bytes, &mut each_line),
            Ok(Happening::Stderr(bytes)) => stderr.push(&bytes, &mut each_line),
            Ok(Happening::Ended(how)) => break how,
            Err(error) => break Err(error.to_string()),
        }
    };
    stdout.flush(&mut each_line);
    stderr.flush(&mut each_line);
    ended
}
