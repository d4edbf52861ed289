//! The examples other than `service`, as real processes.

#![cfg(all(unix, feature = "signal"))]

mod common;

use std::fs;
use std::io::Read;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use common::process::{ChildGuard, Server, build_example, read_response};

const ABC_DIGEST: &str = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad";
const EMPTY_DIGEST: &str = "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855";

#[test]
fn quickstart_prints_each_result() {
    let output = Command::new(build_example("quickstart")).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    for part in ["got 49", "4 threads", "admitted", "[1, 4, 9, 16, 25, 36]", "terminated: true"] {
        assert!(text.contains(part), "{text}");
    }
}

#[test]
fn checksum_reports_an_unreadable_file_and_hashes_the_others() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name: &str| directory.path().join(name);
    fs::create_dir_all(path("tree/deep")).unwrap();
    for (name, content) in [("tree/deep/abc", "abc"), ("tree/odd\n\\name", ""), ("tree/secret", "")]
    {
        fs::write(path(name), content).unwrap();
    }
    fs::set_permissions(path("tree/secret"), PermissionsExt::from_mode(0o000)).unwrap();
    fs::set_permissions(&directory, PermissionsExt::from_mode(0o755)).unwrap();

    // Root can read anything, so run a world-readable copy of the example as user 65534.
    assert!(
        Command::new("cp")
            .arg(build_example("checksum"))
            .arg(path("checksum"))
            .status()
            .unwrap()
            .success()
    );
    let mut command = Command::new(path("checksum"));
    if fs::metadata(&directory).unwrap().uid() == 0 {
        command.uid(65534);
    }
    let output = command.current_dir(&directory).arg("tree").output().unwrap();

    let mut lines: Vec<_> = std::str::from_utf8(&output.stdout).unwrap().lines().collect();
    lines.sort();
    assert_eq!(
        lines,
        [format!(r"\{EMPTY_DIGEST}  tree/odd\n\\name"), format!("{ABC_DIGEST}  tree/deep/abc")]
    );
    assert!(
        String::from_utf8_lossy(&output.stderr).contains(r#""tree/secret": Permission denied"#)
    );
    assert_eq!(output.status.code(), Some(1));
}

#[test]
#[cfg(target_os = "linux")]
fn ctrl_c_stops_checksum_in_the_middle_of_a_file() {
    let directory = tempfile::tempdir().unwrap();
    let sparse = directory.path().canonicalize().unwrap().join("sparse");
    fs::File::create(&sparse).unwrap().set_len(1 << 40).unwrap();
    let mut process = ChildGuard(
        Command::new(build_example("checksum"))
            .arg(directory.path())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap(),
    );
    let open_files = || fs::read_dir(format!("/proc/{}/fd", process.0.id())).unwrap().flatten();
    common::wait_until(|| {
        open_files().any(|open| fs::read_link(open.path()).is_ok_and(|path| path == sparse))
    });

    process.send_signal("INT");
    assert_eq!(process.wait_for_exit().code(), Some(130));
    let mut stderr = String::new();
    process.0.stderr.take().unwrap().read_to_string(&mut stderr).unwrap();
    assert_eq!(stderr, "checksum: interrupted after 0 files\n");
}

#[test]
fn checksum_names_the_cause_for_a_missing_directory() {
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(build_example("checksum"));
    let output = command.current_dir(&directory).arg("missing").output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    common::assert_contains(stderr, &[r#""missing": No such file or directory"#]);
    assert_eq!(output.status.code(), Some(1));
}

#[test]
fn ctrl_c_stops_checksum_while_its_output_is_blocked() {
    // 2,000 lines of over 200 bytes exceed the pipe's buffer.
    let directory = tempfile::tempdir().unwrap();
    (0..2000)
        .for_each(|index| fs::write(directory.path().join(format!("{index:0200}")), "").unwrap());
    let mut command = Command::new(build_example("checksum"));
    command.arg(directory.path()).stdout(Stdio::piped()).stderr(Stdio::null());
    let mut process = ChildGuard(command.spawn().unwrap());
    process.0.stdout.as_mut().unwrap().read_exact(&mut vec![0; 100_000]).unwrap();
    process.send_signal("INT");
    assert_eq!(process.wait_for_exit().code(), Some(130));
}

/// Starts `graceful_shutdown`, and sends SIGTERM once a request's task is running.
fn terminate_during_request(
    grace_seconds: u16,
    task_seconds: u64,
) -> (Server, std::net::TcpStream, Instant) {
    let mut command = Command::new(build_example("graceful_shutdown"));
    let server = Server::start(command.arg(format!("--grace-seconds={grace_seconds}")));
    let request = server.send_request(&format!("GET /sleep/{task_seconds}"));
    server.wait_for_line(&["sleeping"]);
    let signal_time = Instant::now();
    server.process.send_signal("TERM");
    server.wait_for_line(&["draining"]);
    (server, request, signal_time)
}

#[test]
fn graceful_shutdown_finishes_a_request_and_exits_before_the_deadline() {
    let (mut server, request, _) = terminate_during_request(3600, 1);
    assert_eq!(read_response(request).status, 200);
    assert_eq!(server.process.wait_for_exit().code(), Some(0));
}

#[test]
fn graceful_shutdown_exits_at_the_deadline_if_a_request_never_ends() {
    let (mut server, _request, signal_time) = terminate_during_request(1, 1_000_000);
    assert_eq!(server.process.wait_for_exit().code(), Some(1));
    assert!(signal_time.elapsed() >= Duration::from_secs(1));
    server.wait_for_line(&["the deadline passed", "graceful_shutdown.rs"]);
}

#[test]
fn graceful_shutdown_exits_at_a_second_signal() {
    let (mut server, _request, _) = terminate_during_request(3600, 1_000_000);
    server.process.send_signal("INT");
    assert_eq!(server.process.wait_for_exit().code(), Some(130));
}

/// Checks one run of the example, and returns offramp's goodput and rejection rate.
fn run_overload_example() -> [u32; 2] {
    let mut command = Command::new(build_example("overload"));
    let output = command.args(["--loads=400", "--seconds=1"]).output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    let row = text.lines().find_map(|line| line.strip_prefix("400%    3200 |")).expect(&text);
    let parse_rates = |columns: &str| -> [u32; 3] {
        let mut rates = columns.split_whitespace();
        std::array::from_fn(|_| rates.next().unwrap().parse().unwrap())
    };
    let (baseline, offramp) = row.split_once('|').unwrap();
    let (baseline, offramp) = (parse_rates(baseline), parse_rates(offramp));
    // Each of the three rates is rounded down.
    for rates in [baseline, offramp] {
        assert!((3198..=3200).contains(&rates.iter().sum::<u32>()), "{text}");
    }
    let ([_, baseline_rejected, baseline_timeouts], [goodput, rejected, _]) = (baseline, offramp);
    assert!(baseline_rejected == 0 && baseline_timeouts > 0, "{text}");
    // Shown if the caller's assertion fails.
    println!("{text}");
    [goodput, rejected]
}

#[test]
fn overload_accounts_for_every_request_and_only_offramp_sheds() {
    // If a busy machine delays the load generator by the client timeout, no request of that run succeeds.
    let mut runs = std::iter::repeat_with(run_overload_example).take(5);
    assert!(runs.any(|[goodput, rejected]| goodput > 0 && rejected > 0));
}
