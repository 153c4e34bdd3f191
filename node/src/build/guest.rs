//! A build's running guest, and running programs in it.

use std::{
    io::{self, BufRead, BufReader, Read},
    sync::Arc,
};

use aenv_protocol::{
    envd::filesystem::FileType,
    step::{FAILURE, Job, PROGRAM},
};
use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use futures_util::FutureExt;
use tokio::sync::mpsc;

use super::{BuildError, job::Archive, log::Lines};
use crate::{
    blocking,
    engine::Hidden,
    executor::{
        Vm,
        envd::{Envd, Program, ProgramEvent, Running},
    },
};

const STEP_TAG: &str = "aenv:step";
const PIECE: u64 = 1 << 20;

pub(super) struct Guest {
    pub(super) hidden: Hidden,
    pub(super) vm: Arc<Vm>,
    pub(super) envd: Envd,
}

impl Guest {
    pub(super) async fn has_shell(&mut self) -> Result<bool, BuildError> {
        Ok(self.envd.kind("/bin/sh").await? == Some(FileType::File))
    }

    /// Runs a script of ours as root. Whatever a user wrote goes in `args`, and so stays text.
    pub(super) async fn script(&self, doing: &str, script: &str, args: &[&str]) -> Result<(), BuildError> {
        let args = ["/bin/sh", "-ec", script, "sh"].iter().chain(args).map(|&arg| arg.into()).collect();
        let program = Program { args, ..as_root() };
        let running = self.envd.start(program).await.map_err(BuildError::guest(doing))?;
        let mut last = String::new();
        let ended = follow(running, |line| last = line).await;
        ended.map_err(|how| if last.is_empty() { how } else { last }).map_err(BuildError::guest(doing))
    }

    /// Has the agent do a step. The inner error says how it ended, or why it could not be done.
    pub(super) async fn perform(
        &mut self,
        job: &Job,
        archives: Vec<Archive>,
        mut each_line: impl FnMut(String),
    ) -> Result<Result<(), String>, BuildError> {
        let (args, tag) = (PROGRAM.map(String::from).into(), Some(STEP_TAG.into()));
        let program = Program { args, tag, has_stdin: true, ..as_root() };
        let mut running = self.envd.start(program).await?;
        running.next().await?;
        let job = Archive::Made(serde_json::to_vec(job).expect("strings and numbers are JSON"));
        let (sender, mut pieces) = mpsc::channel(2);
        let reading =
            blocking(move || [job].into_iter().chain(archives).try_for_each(|it| send_part(it, &sender)));
        let feeding = async {
            // Input that is not taken is for the step's end to explain.
            while let Some(piece) = pieces.recv().await
                && self.envd.send_input(STEP_TAG, piece).await.is_ok()
            {}
            drop(pieces);
            Ok(())
        };
        let mut reason = None;
        let following = follow(running, |line| match line.strip_prefix(FAILURE) {
            Some(why) => reason = Some(why.to_owned()),
            None => each_line(line),
        });
        let (ended, (), ()) =
            tokio::try_join!(following.map(Ok), feeding, reading).map_err(BuildError::Archive)?;
        Ok(ended.map_err(|how| reason.unwrap_or(how)))
    }
}

fn as_root() -> Program {
    Program { user: Some("root".into()), cwd: Some("/".into()), ..Program::default() }
}

/// Blocks. Nothing of an archive is parsed on the host, which only spares the guest its gzip.
fn send_part(part: Archive, pieces: &mpsc::Sender<Bytes>) -> io::Result<()> {
    let mut part: Box<dyn Read> = match part {
        Archive::Made(bytes) => Box::new(io::Cursor::new(bytes)),
        Archive::Uploaded(file) => {
            let mut file = BufReader::new(file);
            let is_gzip = file.fill_buf()?.starts_with(&[0x1f, 0x8b]);
            if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) }
        }
    };
    loop {
        let mut piece = vec![0; 4];
        let length = part.by_ref().take(PIECE).read_to_end(&mut piece)?;
        piece[..4].copy_from_slice(&length.to_le_bytes()[..4]);
        if pieces.blocking_send(piece.into()).is_err() || length == 0 {
            return Ok(());
        }
    }
}

pub(super) async fn follow(mut running: Running, mut each_line: impl FnMut(String)) -> Result<(), String> {
    let [mut stdout, mut stderr] = [Lines::default(), Lines::default()];
    let ended = loop {
        match running.next().await {
            Ok(ProgramEvent::Started) => {}
            Ok(ProgramEvent::Stdout(bytes)) => stdout.push(&bytes, &mut each_line),
            Ok(ProgramEvent::Stderr(bytes)) => stderr.push(&bytes, &mut each_line),
            Ok(ProgramEvent::Ended(how)) => break how,
            Err(error) => break Err(error.to_string()),
        }
    };
    stdout.flush(&mut each_line);
    stderr.flush(&mut each_line);
    ended
}
