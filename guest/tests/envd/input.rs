//! Standard input and terminals.

use aenv_protocol::connect::{Code, Codec};
use aenv_protocol::envd::process::process_input::Input;
use aenv_protocol::envd::process::stream_input_request::{DataEvent, Event, KeepAlive, StartEvent};
use aenv_protocol::envd::process::*;
use http_body_util::StreamBody;
use hyper::body::Frame;

use crate::command::{by_pid, shell, stdin};
use crate::server::Server;

in_both_codecs!(
    stdin_stays_open_until_closed_unless_declined,
    streamed_input_is_delivered_as_it_arrives,
    input_to_a_command_that_dies_unread_fails,
    a_terminal_echoes_resizes_and_interrupts,
);

const STREAM_INPUT: &str = "/process.Process/StreamInput";

fn terminal(cols: u32, rows: u32) -> Option<Pty> {
    Some(Pty { size: Some(pty::Size { cols, rows }) })
}

async fn stdin_stays_open_until_closed_unless_declined(codec: Codec) {
    let server = Server::start(codec).await;
    assert_eq!(server.envd.run(StartRequest { stdin: Some(false), ..shell("cat") }).await, "");

    let mut command = server.envd.start(shell("cat; echo closed; exec sleep 120")).await.unwrap();
    let pid = command.pid;
    server.envd.input(pid, stdin("typed ")).await.unwrap();
    assert_eq!(server.envd.input(pid, Input::Pty("x".into())).await.unwrap_err().code, Code::Internal);
    server.envd.close_stdin(pid).await.unwrap();
    server.envd.close_stdin(pid).await.unwrap();
    command.expect("typed closed").await;
    assert_eq!(server.envd.input(pid, stdin("late")).await.unwrap_err().code, Code::Internal);
    server.envd.signal(pid, Signal::Sigkill).await.unwrap();
}

async fn streamed_input_is_delivered_as_it_arrives(codec: Codec) {
    let server = Server::start(codec).await;
    let mut command = server.envd.start(shell("exec cat")).await.unwrap();
    let data = |text| Event::Data(DataEvent { input: Some(ProcessInput { input: Some(stdin(text)) }) });

    let (sender, mut receiver) = tokio::sync::mpsc::unbounded_channel();
    let body = StreamBody::new(futures_util::stream::poll_fn(move |context| receiver.poll_recv(context)));
    let typing = async {
        let sender = sender;
        let send = |event| {
            let frame = codec.frame(&StreamInputRequest { event: Some(event) }).unwrap();
            sender.send(Ok(Frame::data(frame))).unwrap();
        };
        send(Event::Start(StartEvent { process: by_pid(command.pid) }));
        send(data("one "));
        command.expect("one ").await;
        send(Event::Keepalive(KeepAlive {}));
        send(data("two"));
        command.expect("one two").await;
    };
    let (mut replies, ()) = tokio::join!(server.envd.stream_body(STREAM_INPUT, body), typing);
    assert_eq!(replies.next().await, Ok(Some(StreamInputResponse {})));
    assert_eq!(replies.next().await, Ok(None));

    for (event, code) in [
        (data("early"), Code::InvalidArgument),
        (Event::Start(StartEvent { process: by_pid(1) }), Code::NotFound),
    ] {
        let request = StreamInputRequest { event: Some(event) };
        let mut replies = server.envd.stream::<StreamInputResponse>(STREAM_INPUT, request).await;
        assert_eq!(replies.next().await.unwrap_err().code, code);
    }
}

async fn input_to_a_command_that_dies_unread_fails(codec: Codec) {
    let server = Server::start(codec).await;
    let flood = bytes::Bytes::from("line\n".repeat(200_000));
    for (pty, input) in [(None, Input::Stdin(flood.clone())), (terminal(80, 24), Input::Pty(flood))] {
        let command = server.envd.start(StartRequest { pty, ..shell("read line") }).await.unwrap();
        assert_eq!(server.envd.input(command.pid, input).await.unwrap_err().code, Code::Internal);
    }
}

async fn a_terminal_echoes_resizes_and_interrupts(codec: Codec) {
    let server = Server::start(codec).await;
    let script = "stty size </dev/tty; read line; stty size <$(tty); exec cat";
    let mut command =
        server.envd.start(StartRequest { pty: terminal(80, 24), ..shell(script) }).await.unwrap();
    let pid = command.pid;
    command.expect("24 80\r\n").await;

    let resize = async |pty| {
        let request = UpdateRequest { process: by_pid(pid), pty };
        server.envd.unary::<UpdateResponse>("/process.Process/Update", request).await
    };
    assert_eq!(resize(terminal(70_000, 1)).await.unwrap_err().code, Code::InvalidArgument);
    resize(terminal(100, 30)).await.unwrap();
    server.envd.input(pid, Input::Pty("go\n".into())).await.unwrap();
    command.expect("go\r\n30 100\r\n").await;
    // The second copy shows that `cat` has replaced the shell.
    server.envd.input(pid, Input::Pty("ping\n".into())).await.unwrap();
    command.expect("ping\r\nping\r\n").await;

    assert_eq!(server.envd.input(pid, stdin("x")).await.unwrap_err().code, Code::Internal);
    assert_eq!(server.envd.close_stdin(pid).await.unwrap_err().code, Code::Internal);
    server.envd.input(pid, Input::Pty("\x03".into())).await.unwrap();
    assert_eq!(command.finish().await.unwrap().status, "signal: interrupt");
}
