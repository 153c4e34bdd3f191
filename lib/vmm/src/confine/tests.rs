//! Python stands in for a VMM that its guest has taken over, and tries what it should not manage.

use super::*;

const FIRST_UID: u32 = 0x7000_0000;
const ATTEMPT: &str = "
import ctypes, errno, mmap, os, socket, sys, threading
def attempt(code):
    try:
        return eval(code)
    except OSError as error:
        return errno.errorcode[error.errno]
for code in sys.argv[1:]:
    print(attempt(code))
";

struct Scene {
    _scratch: tempfile::TempDir,
    home: PathBuf,
    dir: PathBuf,
    confinement: Confinement,
}

impl Scene {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let home = scratch.path().join("home");
        let dir = home.join("vm");
        fs::create_dir_all(&dir).and_then(|()| set_mode(&dir, DIRECTORY_MODE)).unwrap();
        fs::create_dir(home.join("run")).unwrap();
        // As with the block daemon's files, no mode protects these.
        for name in ["memory", "disk0", "neighbour"] {
            let file = home.join(name);
            fs::write(&file, name).and_then(|()| set_mode(&file, 0o666)).unwrap();
            std::os::unix::fs::symlink(file, dir.join(name)).unwrap();
        }
        // The home lies among what is shown, as one below `/usr` would.
        set_mode(scratch.path(), 0o755).unwrap();
        let shown = ["/usr", "/lib", "/lib64"].map(PathBuf::from);
        let root = Root::of(
            &home,
            &home.join("run"),
            &[&shown[..], &[scratch.path().into()]].concat(),
            &["/dev/null"],
        )
        .unwrap();
        let confinement = Confinement {
            isolation: Some((root, FIRST_UID)),
            cgroups: None,
            gauge: Gauge::new(None, CgroupChoice::Off),
        };
        Self { _scratch: scratch, home, dir, confinement }
    }

    fn assert_results(&self, filter: Filter, cases: &[(&str, &str)]) {
        let (mut output, written) = io::pipe().unwrap();
        let arguments = ["/usr/bin/python3", "-Ic", ATTEMPT].into_iter().chain(cases.iter().map(|it| it.0));
        let program = Program {
            path: "/usr/bin/python3".into(),
            arguments: arguments.map(OsString::from).collect(),
            descriptors: vec![
                Descriptor::Lent("memory"),
                written.try_clone().unwrap().into(),
                written.into(),
            ],
            lent: vec![Lent::to_read("memory"), Lent::to_write("disk0")],
            filter,
            opens_tap: false,
        };
        let pid = self.confinement.start(program, &self.dir, &Cgroup::default(), None).unwrap();
        let mut said = String::new();
        output.read_to_string(&mut said).unwrap();
        rustix::process::waitpid(Some(pid), WaitOptions::empty()).unwrap();
        assert_eq!(cases.iter().map(|it| it.0).zip(said.lines()).collect::<Vec<_>>(), cases, "{said}");
    }
}

#[test]
fn vmm_opens_its_own_files_and_no_others() {
    let scene = Scene::new();
    let list_home = format!("os.listdir({:?})", scene.home);
    let cases = [
        ("open('disk0', 'r+').read()", "disk0"),
        ("open('memory').read()", "memory"),
        ("open('memory', 'r+')", "EROFS"),
        ("open('neighbour')", "ENOENT"),
        ("open('new', 'w')", "EACCES"),
        ("os.unlink('neighbour')", "EACCES"),
        ("os.listdir('.')", "EACCES"),
        (&list_home, "[]"),
        ("[os.path.exists(it) for it in ('/proc', '/sys', '/etc/passwd')]", "[False, False, False]"),
        ("open('/usr/new', 'w')", "EROFS"),
        ("open('/new', 'w')", "EROFS"),
        ("os.fstat(3)", "EBADF"),
    ];
    scene.assert_results(Filter::Plain, &cases);
}

#[test]
fn vmm_is_a_user_of_its_own_that_makes_threads_and_local_sockets_only() {
    let own_user =
        format!("{{*os.getresuid(), *os.getresgid(), *os.getgroups()}} == {{{FIRST_UID} + os.getpid()}}");
    let cases = [
        (&own_user[..], "True"),
        ("os.sysconf('SC_OPEN_MAX') <= 2048", "True"),
        ("os.setuid(0)", "EPERM"),
        ("os.kill(os.getppid(), 0)", "EPERM"),
        ("os.fork()", "EPERM"),
        ("threading.Thread().start()", "None"),
        ("socket.socket(socket.AF_INET)", "EPERM"),
        ("socket.socket(socket.AF_NETLINK, socket.SOCK_RAW)", "EPERM"),
        ("socket.socket(socket.AF_UNIX).close()", "None"),
        ("ctypes.CDLL(None).unshare(0x10000000)", "-1"),
    ];
    Scene::new().assert_results(Filter::Plain, &cases);
}

#[test]
fn qemu_maps_the_shared_memory_and_cannot_change_it() {
    let cases = [
        ("ctypes.CDLL(None).open(b'memory', os.O_RDWR)", "0"),
        ("mmap.mmap(0, 0, mmap.MAP_PRIVATE).write(b'own')", "3"),
        ("mmap.mmap(0, 0, mmap.MAP_SHARED)", "EACCES"),
        ("ctypes.CDLL(None).fallocate(0, 3, 0, 4096)", "0"),
        ("os.pread(0, 9, 0)", "b'memory'"),
    ];
    Scene::new().assert_results(Filter::MemoryOnStdin, &cases);
}

#[test]
fn program_that_cannot_be_run_is_an_error_that_names_the_step() {
    let scene = Scene::new();
    let (path, arguments) = ("/absent".into(), vec!["absent".into()]);
    let program = Program {
        path,
        arguments,
        descriptors: vec![],
        lent: vec![],
        filter: Filter::Plain,
        opens_tap: false,
    };
    let error = scene.confinement.start(program, &scene.dir, &Cgroup::default(), None).unwrap_err();
    assert!(error.to_string().starts_with("cannot run the VMM: No such file"), "{error}");
}
