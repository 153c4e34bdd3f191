//! Starting, finding, signalling and ending processes.

use std::fs;

use aenv_protocol::connect::{Code, Codec};
use aenv_protocol::envd::process::process_event::{EndEvent, Event};
use aenv_protocol::envd::process::process_selector::Selector;
use aenv_protocol::envd::process::*;

use crate::command::{by_pid, shell, stdin};
use crate::server::Server;

in_both_codecs!(
    a_command_reports_its_output_and_exit_status,
    a_command_runs_as_its_user_with_layered_variables,
    a_command_that_cannot_start_says_why,
    signals_end_a_command_in_the_words_clients_match,
    a_command_outlives_its_stream_and_can_be_rejoined,
    the_deadline_kills_a_command_whose_client_has_left,
    inherited_pipes_delay_the_end_until_a_signal,
    an_idle_stream_is_kept_alive,
    a_command_killed_for_memory_says_so,
);

fn configured(script: &str, change: impl FnOnce(&mut ProcessConfig)) -> StartRequest {
    let mut request = shell(script);
    change(request.process.as_mut().unwrap());
    request
}

fn ending(exit_code: i32, status: &str) -> EndEvent {
    EndEvent {
        exit_code,
        exited: exit_code >= 0,
        status: status.into(),
        error: (exit_code != 0).then(|| status.into()),
    }
}

async fn a_command_reports_its_output_and_exit_status(codec: Codec) {
    let server = Server::start(codec).await;
    let mut command = server.envd.start(shell("echo $$; echo oops >/dev/stderr; exit 3")).await.unwrap();
    assert_eq!(command.finish().await, Ok(ending(3, "exit status 3")));
    assert_eq!((command.stdout, command.stderr), (format!("{}\n", command.pid), "oops\n".into()));

    // With SIGPIPE left ignored, `yes` would complain.
    let mut command = server.envd.start(shell("yes | head -1")).await.unwrap();
    assert_eq!(command.finish().await, Ok(ending(0, "exit status 0")));
    assert_eq!(command.stderr, "");
}

async fn a_command_runs_as_its_user_with_layered_variables(codec: Codec) {
    let server = Server::start(codec).await;
    let home = server.home("").display().to_string();
    let request = configured("id -u; id -G; pwd; echo $HOME $USER $SHARED $KEPT $E2B_SANDBOX_ID", |config| {
        config.envs.insert("SHARED".into(), "request".into());
    });
    assert_eq!(
        server.envd.run(request).await,
        format!("41000\n41000 41001\n{home}\n{home} user request kept first\n")
    );
    let request = configured("id -u; pwd", |config| config.cwd = Some("../user".into()));
    assert_eq!(server.envd.as_user("root").run(request).await, format!("0\n{home}\n"));
    let refused = server.envd.as_user("nobody-here").start(shell("true")).await.err().unwrap();
    assert_eq!(refused.code, Code::Unauthenticated);
}

async fn a_command_that_cannot_start_says_why(codec: Codec) {
    let server = Server::start(codec).await;
    for (request, cause) in [
        (StartRequest::default(), "process.cmd"),
        (configured("", |config| config.cwd = Some("nowhere".into())), "nowhere' does not exist"),
        (configured("", |config| config.cmd = "no-such-program".into()), "no such program in PATH"),
        (configured("", |config| config.cmd = "/no/such".into()), "executing it: No such file"),
        (configured("", |config| drop(config.envs.insert("A=B".into(), String::new()))), "A=B"),
        (shell("a\0b"), "NUL"),
    ] {
        let error = server.envd.start(request).await.err().unwrap();
        assert_eq!(error.code, Code::InvalidArgument);
        assert!(error.message.contains(cause), "{error}");
    }
    assert_eq!(server.envd.list().await, []);
}

async fn signals_end_a_command_in_the_words_clients_match(codec: Codec) {
    let server = Server::start(codec).await;
    for (signal, status) in [(Signal::Sigkill, "signal: killed"), (Signal::Sigterm, "signal: terminated")] {
        let mut command = server.envd.start(shell("exec cat")).await.unwrap();
        let refused = server.envd.signal(command.pid, Signal::Unspecified).await;
        assert_eq!(refused.unwrap_err().code, Code::InvalidArgument);
        server.envd.signal(command.pid, signal).await.unwrap();
        assert_eq!(command.finish().await, Ok(ending(-1, status)));
        assert_eq!(server.envd.signal(command.pid, signal).await.unwrap_err().code, Code::NotFound);
    }
}

async fn a_command_outlives_its_stream_and_can_be_rejoined(codec: Codec) {
    let server = Server::start(codec).await;
    let request = StartRequest { tag: Some("job".into()), ..shell("echo before; read line; echo $line") };
    let mut first = server.envd.start(request.clone()).await.unwrap();
    first.expect("before").await;
    let pid = first.pid;
    drop(first);
    assert_eq!(server.envd.list().await, [ProcessInfo { config: request.process, pid, tag: request.tag }]);

    let by_tag = Some(ProcessSelector { selector: Some(Selector::Tag("job".into())) });
    let listeners = [server.envd.connect(by_pid(pid)).await, server.envd.connect(by_tag).await];
    server.envd.input(pid, stdin("after\n")).await.unwrap();
    for mut listener in listeners.map(Result::unwrap) {
        assert_eq!(listener.finish().await.unwrap().exit_code, 0);
        assert_eq!((listener.pid, &*listener.stdout), (pid, "after\n"));
    }

    assert_eq!(server.envd.list().await, []);
    let mut late = server.envd.connect(by_pid(pid)).await.unwrap();
    assert_eq!(late.finish().await, Ok(ending(0, "exit status 0")));
    assert_eq!(server.envd.connect(by_pid(1)).await.err().unwrap().code, Code::NotFound);
}

async fn the_deadline_kills_a_command_whose_client_has_left(codec: Codec) {
    let server = Server::start(codec).await;
    let hurried = server.envd.with("connect-timeout-ms", "2000");
    let patient = server.envd.start(shell("exec cat")).await.unwrap();
    let left = hurried.start(shell("exec cat")).await.unwrap().pid;
    let mut stayed = hurried.start(shell("exec cat")).await.unwrap();
    let mut joined = hurried.connect(by_pid(patient.pid)).await.unwrap();

    assert_eq!(stayed.finish().await.unwrap_err().code, Code::DeadlineExceeded);
    assert_eq!(joined.finish().await.unwrap_err().code, Code::DeadlineExceeded);
    for pid in [left, stayed.pid] {
        let end = server.envd.connect(by_pid(pid)).await.unwrap().finish().await;
        assert_eq!(end, Ok(ending(-1, "signal: killed")));
    }
    let survivors: Vec<u32> = server.envd.list().await.iter().map(|process| process.pid).collect();
    assert_eq!(survivors, [patient.pid]);
}

async fn inherited_pipes_delay_the_end_until_a_signal(codec: Codec) {
    let server = Server::start(codec).await;
    let script = "exec 3<&0; (while kill -0 $$ 2>/dev/null; do :; done; echo orphaned; cat <&3) &";
    let mut command = server.envd.start(shell(script)).await.unwrap();
    command.expect("orphaned").await;
    server.envd.input(command.pid, stdin("still here\n")).await.unwrap();
    command.expect("still here").await;
    server.envd.signal(command.pid, Signal::Sigkill).await.unwrap();
    assert_eq!(command.finish().await, Ok(ending(0, "exit status 0")));
}

async fn an_idle_stream_is_kept_alive(codec: Codec) {
    let server = Server::start(codec).await;
    let mut command =
        server.envd.with("keepalive-ping-interval", "1").start(shell("exec cat")).await.unwrap();
    assert!(matches!(command.next().await, Ok(Event::Keepalive(_))));
}

async fn a_command_killed_for_memory_says_so(codec: Codec) {
    let server = Server::start(codec).await;
    let mut victim = server.envd.start(shell("exec cat")).await.unwrap();
    let mut bystander = server.envd.start(shell("exec cat")).await.unwrap();
    let mut parent = server.envd.start(shell("cat; exit 137")).await.unwrap();
    let record = format!("3,512,9000,-;Out of memory: Killed process {} (cat) total-vm:9kB\n", victim.pid);
    fs::write(server.directory.path().join("kmsg"), record).unwrap();
    let mut later = server.envd.start(shell("exit 137")).await.unwrap();
    server.envd.signal(victim.pid, Signal::Sigkill).await.unwrap();
    server.envd.signal(bystander.pid, Signal::Sigkill).await.unwrap();
    server.envd.close_stdin(parent.pid).await.unwrap();
    for (command, error) in [
        (&mut victim, "signal: killed: the sandbox ran out of memory"),
        (&mut bystander, "signal: killed"),
        (&mut parent, "exit status 137: the sandbox ran out of memory"),
        (&mut later, "exit status 137"),
    ] {
        assert_eq!(command.finish().await.unwrap().error.unwrap(), error);
    }
}
