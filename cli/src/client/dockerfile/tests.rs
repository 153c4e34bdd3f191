use super::*;

fn read(text: &str) -> Result<Dockerfile> {
    let (args, secrets) = ([("GIVEN".into(), "$x".into())].into(), ["key".into()].into());
    parse(text.as_bytes(), &Given { args, secrets, target: None })
}

fn shown(it: &Planned) -> String {
    let sources = it.local.iter().map(|it| &it.sources).chain(it.step.from.iter().map(|it| &it.sources));
    let words =
        [&it.step.kind].into_iter().chain(sources.flatten()).chain(&it.step.args).chain(&it.step.text);
    Vec::from_iter(words.cloned()).join("|")
}

fn steps(text: &str) -> Vec<String> {
    read(&format!("FROM a\n{text}")).unwrap().stages.last().unwrap().steps.iter().map(shown).collect()
}

fn bases(file: &Dockerfile) -> Vec<String> {
    let shown = |it: &Stage| match &it.base {
        Base::Named(name) | Base::Source(name) => name.clone(),
        Base::Stage(index) => index.to_string(),
    };
    file.stages.iter().map(shown).collect()
}

#[test]
fn continuations_comments_case_and_line_ends_change_nothing() {
    let text = "# syntax=docker/dockerfile:1\n\n  from\ta AS b\nRun echo \\  \n# why\n\n  # more\n  c # d\n";
    let crlf = text.replace('\n', "\r\n");
    let wide = "\u{feff}".encode_utf16().chain(crlf.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    for bytes in [text.into(), format!("\u{feff}{crlf}").into_bytes(), wide] {
        let file = parse(&bytes, &Given::default()).unwrap();
        let step = &file.stages[0].steps[0];
        assert_eq!((bases(&file), step.line, shown(step)), (vec!["a".into()], 4, "RUN|echo   c # d".into()));
    }
}

#[test]
fn shell_parameters_are_empty_and_an_escaped_backslash_continues_nothing() {
    assert_eq!(steps("ENV V=\"$$ x\" W=$1\nRUN one\\\\\nRUN two"), ["ENV|V| x|W|", r"RUN|one\\", "RUN|two"]);
}

#[test]
fn here_documents_reach_the_shell_or_the_file_whole() {
    assert_eq!(steps("RUN <<E\n# kept\na \\\nE\nUSER b"), ["RUN|# kept\na \\\n", "USER|b"]);
    assert_eq!(steps("RUN cat <<-'A' >x <<B\n\t$a\n\tA\nb\nB"), ["RUN|cat <<-'A' >x <<B\n$a\nA\nb\nB"]);
    assert_eq!(steps("RUN echo '<<A' $((1<<N)) <<<B a<<C\nUSER b").len(), 2);
    assert_eq!(steps("RUN <<E\nE \nE\nRUN <<F\na\nF "), ["RUN|E \n", "RUN|a\n"]);
    assert_eq!(steps("RUN <<E\n#!/usr/bin/env python3\n1\nE"), ["RUN|'/dev/pipes/E'"]);
    assert_eq!(
        steps("COPY f <<a <<\"b\" /to\n'$A'\na\n$A\nb"),
        ["COPY|f||/to/||", "COPY|a|/to/|||'${A}'\n", "COPY|b|/to/|||\\$A\n"]
    );
}

#[test]
fn arguments_come_from_the_flag_the_default_or_before_from() {
    let text = "ARG TAG=1 GIVEN\nFROM a:$TAG\nARG TAG GIVEN=no UNSET TARGETARCH\nCOPY v$TAG$UNSET $PWD/";
    let file = read(text).unwrap();
    let steps = Vec::from_iter(file.stages[0].steps.iter().map(shown));
    assert_eq!(steps, ["ARG|TAG|1", r"ARG|GIVEN|\$x", "ARG|TARGETARCH|amd64", "COPY|v1||${PWD}/||"]);
    assert_eq!((bases(&file), file.warnings.len()), (vec!["a:1".into()], 0));
    assert_eq!(read("FROM a").unwrap().warnings, ["no ARG takes --build-arg GIVEN"]);
}

#[test]
fn both_forms_of_each_instruction_are_read() {
    assert_eq!(steps("ENV A b  c\nENV A=1 B=\"x y\" C="), ["ENV|A|b  c", "ENV|A|1|B|x y|C|"]);
    assert_eq!(steps("LABEL \"a b\"=\"c\" d=e\nLABEL f g h"), ["LABEL|a b|c|d|e", "LABEL|f|g h"]);
    assert_eq!(steps("RUN [\"a\", \"b c\"]\nRUN [ -f a ]"), ["EXEC|a|b c", "RUN|[ -f a ]"]);
    assert_eq!(steps("COPY --chown=\"a:b\" --chmod=u+x [\"x y\", \"z\"]"), ["COPY|x y||z|a:b|u+x"]);
}

#[test]
fn only_the_stages_that_the_result_needs_are_built() {
    let text = "FROM a AS Base\nFROM --platform=arm64 b AS other\nCOPY $NONE b\nFROM base AS maker\nRUN c\n\
        FROM d\nCOPY --from=MAKER e f\nCOPY --from=g e f\nRUN --mount=from=0,target=h --mount=from=g,target=i j";
    let file = read(text).unwrap();
    assert_eq!(bases(&file), ["a", "0", "g", "d"]);
    let copied = file.stages[3].steps.iter().filter_map(|it| Some(it.step.from.as_ref()?.stage));
    assert_eq!(Vec::from_iter(copied), [1, 2]);
    let given = Given { target: Some("maker".into()), ..Given::default() };
    assert_eq!(bases(&parse(text.as_bytes(), &given).unwrap()), ["a", "0"]);
}

#[test]
fn mounts_have_buildkit_s_defaults() {
    let mounts = |flags: &str| {
        let file = read(&format!("FROM a\nRUN {flags} b")).unwrap();
        serde_json::json!(file.stages.last().unwrap().steps[0].step.mounts).to_string().replace('"', "")
    };
    for (flags, wanted) in [
        ("--mount=target=/a", "[{source:.,target:/a,type:bind,writable:false}]"),
        ("--mount=type=tmpfs,dst=a,size=1.5k", "[{size:1536,target:a,type:tmpfs}]"),
        (
            "--mount=\"type=cache,target=$A,sharing=locked,uid=7\"",
            "[{access:{gid:0,mode:493,uid:7},id:${A},target:${A},type:cache,writable:true}]",
        ),
        (
            "--mount=type=secret,id=key",
            "[{access:{gid:0,mode:256,uid:0},id:key,target:/run/secrets/key,type:secret}]",
        ),
        ("--mount=type=secret,id=other --mount=type=ssh", "null"),
    ] {
        assert_eq!(mounts(flags), wanted);
    }
}

#[test]
fn every_spelling_of_the_platform_is_known() {
    for platform in
        ["linux/amd64", "linux/x86_64", "Linux/X86-64", "linux/amd64/v1", "amd64", "$BUILDPLATFORM"]
    {
        assert!(read(&format!("FROM --platform={platform} a")).is_ok(), "{platform}");
    }
    for platform in ["linux/arm64", "arm64", "windows/amd64", "linux/386", "linux/amd64/v1/x"] {
        assert!(read(&format!("FROM --platform={platform} a")).is_err(), "{platform}");
    }
}

#[test]
fn entrypoint_and_cmd_combine_as_in_docker() {
    for (text, wanted) in [
        ("CMD [\"b\"]\nENTRYPOINT [\"a\"]", Some("a b")),
        ("ENTRYPOINT [\"a\"]\nCMD b", Some("a SHELL b")),
        ("ENTRYPOINT a\nCMD [\"b\"]", Some("SHELL a")),
        ("CMD b\nSHELL [\"a\"]", Some("/bin/sh -c b")),
        ("SHELL [\"bash\", \"-c\"]\nENTRYPOINT []\nCMD b", Some("bash -c b")),
        ("CMD a\nCMD []", None),
        ("CMD [\"b\"]\nFROM first", Some("b")),
        ("CMD [\"b\"]\nFROM first\nENTRYPOINT [\"a\"]", Some("a")),
        ("CMD [\"b\"]\nFROM other", None),
    ] {
        let Command { args, text: script } = read(&format!("FROM a AS first\n{text}")).unwrap().start;
        let start = [args, script.into_iter().flat_map(|it| ["SHELL".into(), it]).collect()].concat();
        assert_eq!(start.join(" "), wanted.unwrap_or_default(), "{text}");
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name_and_line() {
    for (text, wanted) in [
        ("COPY --from=0 x y", "COPY: the stage 0 does not come before this one"),
        ("RUN --device=a b", "RUN: aenv does not support --device"),
        ("RUN --mount=type=cache b", "RUN: --mount: it needs a target"),
        ("RUN --mount=type=tmpfs,target=a,uid=1 b", "RUN: --mount: a mount of type tmpfs takes no \"uid\""),
        ("RUN --mount=type=secret,id=a,required b", "RUN: --mount: the secret a is required"),
        ("RUN --mount=type=ssh,required b", "RUN: --mount: aenv forwards no SSH agent"),
        ("ADD https://a.test/b.git#v1 c", "ADD: aenv does not support a Git repository"),
        ("COPY https://a.test/b c", "COPY: only ADD takes a URL"),
        ("ADD --checksum=sha256:00 b c", "ADD: --checksum needs one source"),
        ("COPY $NONE/a b", "COPY: ${NONE}/a has a variable"),
        ("COPY --chmod=rw a b", "COPY: the mode \"rw\" is neither"),
        ("COPY a", "COPY: it takes sources and a target"),
        ("ONBUILD RUN a", "ONBUILD: aenv does not support it"),
        ("ENV A=b c", "ENV: each word must be NAME=VALUE"),
        ("ENV A=\"b", "ENV: a quote is not closed"),
        ("WORKDIR ${A^^}", "WORKDIR: a ${...} takes a name"),
        ("RUN", "RUN: it needs an argument"),
        ("RUN <<E\na", "the here-document has no line that says E"),
        ("FORM a", "FORM: there is no such instruction"),
    ] {
        let error = format!("{:#}", read(&format!("FROM a\n\n{text}")).err().unwrap());
        assert!(error.starts_with(&format!("line 3: {wanted}")), "{error}");
    }
    let large = format!("FROM a\nENV B={}\nENV C=$B D=$B", "x".repeat(100_000));
    for text in [
        &large,
        "FROM a\nENV S=$HOME\nCOPY ${S:-b} c",
        "",
        "RUN a\nFROM a",
        "# escape=`\nFROM a",
        &"FROM a\n".repeat(101),
    ] {
        assert!(read(text).is_err(), "{text}");
    }
}
