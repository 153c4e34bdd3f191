use super::*;

fn read(text: &str) -> Result<Dockerfile> {
    parse(text.as_bytes(), [("GIVEN".into(), "$x".into())].into())
}

fn steps(text: &str) -> Vec<String> {
    let shown = |it: &Planned| {
        [vec![it.step.kind.clone()], it.sources.clone(), it.step.args.clone()].concat().join("|")
    };
    read(&format!("FROM a\n{text}")).unwrap().steps.iter().map(shown).collect()
}

#[test]
fn continuations_comments_case_and_line_ends_change_nothing() {
    let text = "# syntax=docker/dockerfile:1\n\n  from\ta AS b\nRun echo \\  \n# why\n\n  # more\n  c # d\n";
    let crlf = text.replace('\n', "\r\n");
    let wide = "\u{feff}".encode_utf16().chain(crlf.encode_utf16()).flat_map(u16::to_le_bytes).collect();
    for bytes in [text.into(), format!("\u{feff}{crlf}").into_bytes(), wide] {
        let file = parse(&bytes, Variables::new()).unwrap();
        assert_eq!((&*file.image, file.steps[0].line), ("a", 4));
        assert_eq!(file.steps[0].step.args, ["echo   c # d"]);
    }
}

#[test]
fn here_documents_reach_the_shell_whole() {
    assert_eq!(steps("RUN <<E\n# kept\na \\\nE\nUSER b"), ["RUN|# kept\na \\\n", "USER|b"]);
    assert_eq!(steps("RUN cat <<-'A' >x <<B\n\t$a\n\tA\nb\nB"), ["RUN|cat <<-'A' >x <<B\n$a\nA\nb\nB"]);
    assert_eq!(steps("RUN echo '<<A' $((1<<N)) <<<B\nUSER b").len(), 2);
    assert!(steps("RUN <<E\n#!/usr/bin/env python3\n1\nE")[0].ends_with("\nE\n/usr/bin/env python3 \"$f\""));
}

#[test]
fn arguments_come_from_the_flag_the_default_or_before_from() {
    let file =
        read("ARG TAG=1 GIVEN\nFROM a:$TAG\nARG TAG GIVEN=no UNSET TARGETARCH\nCOPY v$TAG $PWD/").unwrap();
    let args = Vec::from_iter(file.steps.iter().map(|it| it.step.args.join("=")));
    assert_eq!(args, ["TAG=1", r"GIVEN=\$x", "TARGETARCH=amd64", "=${PWD}/=root="]);
    assert_eq!(
        (&*file.image, &file.steps[3].sources[..], file.warnings.len()),
        ("a:1", &["v1".into()][..], 0)
    );
    assert_eq!(read("FROM a").unwrap().warnings, ["no ARG takes --build-arg GIVEN"]);
}

#[test]
fn both_forms_of_each_instruction_are_read() {
    assert_eq!(steps("ENV A b  c\nENV A=1 B=\"x y\" C="), ["ENV|A|b  c", "ENV|A|1|B|x y|C|"]);
    assert_eq!(steps("RUN [\"a\", \"b c\"]\nRUN [ -f a ]"), ["EXEC|a|b c", "RUN|[ -f a ]"]);
    assert_eq!(steps("SHELL [\"sh\", \"-ec\"]\nRUN a"), ["EXEC|sh|-ec|a"]);
    assert_eq!(steps("COPY --chown=a:b --chmod=600 [\"x y\", \"z\"]"), ["COPY|x y||z|a:b|600"]);
}

#[test]
fn entrypoint_and_cmd_combine_as_in_docker() {
    let args = |args: &[&str]| Some(Program::Args(args.iter().map(|&arg| arg.into()).collect()));
    for (text, wanted) in [
        ("CMD [\"b\"]\nENTRYPOINT [\"a\"]", args(&["a", "b"])),
        ("ENTRYPOINT [\"a\"]\nCMD b", args(&["a", "/bin/sh", "-c", "b"])),
        ("ENTRYPOINT a\nCMD [\"b\"]", Some(Program::Shell("a".into()))),
        ("ENTRYPOINT []\nCMD b", Some(Program::Shell("b".into()))),
        ("CMD a\nCMD []", None),
    ] {
        assert_eq!(read(&format!("FROM a\n{text}")).unwrap().start, wanted, "{text}");
    }
}

#[test]
fn what_is_not_implemented_is_refused_by_name_and_line() {
    for (text, wanted) in [
        ("FROM b", "FROM: aenv builds one stage only"),
        ("COPY --from=b x y", "COPY: aenv does not support --from"),
        ("RUN --mount=type=cache,target=/a b", "RUN: aenv does not support --mount"),
        ("ADD https://a.test/b c", "ADD: aenv does not support a URL"),
        ("COPY <<E a\nE", "COPY: aenv supports here-documents only in RUN"),
        ("COPY $NONE/a b", "COPY: ${NONE}/a has a variable"),
        ("COPY a", "COPY: it takes sources and a target"),
        ("ONBUILD RUN a", "ONBUILD: aenv does not support it"),
        ("ENV A=b c", "ENV: each word must be NAME=VALUE"),
        ("ENV A=\"b", "ENV: a quote is not closed"),
        ("WORKDIR ${A%b}", "WORKDIR: of the forms"),
        ("RUN", "RUN: it needs an argument"),
        ("RUN <<E\na", "the here-document has no line that says E"),
        ("FORM a", "FORM: there is no such instruction"),
    ] {
        let error = format!("{:#}", read(&format!("FROM a\n\n{text}")).err().unwrap());
        assert!(error.starts_with(&format!("line 3: {wanted}")), "{error}");
    }
    for text in ["", "RUN a\nFROM a", "# escape=`\nFROM a", "FROM --platform=linux/arm64 a"] {
        assert!(read(text).is_err(), "{text}");
    }
}
