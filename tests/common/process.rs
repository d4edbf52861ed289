//! Runs tests and examples as child processes.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};

use super::EventLog;

/// Runs the calling test again in a child process, which runs `body`.
pub fn run_in_subprocess(body: impl FnOnce()) {
    const CHILD_VARIABLE: &str = "OFFRAMP_TEST_SUBPROCESS";
    if std::env::var_os(CHILD_VARIABLE).is_some() {
        return body();
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child
        .args([&super::get_thread_name(), "--exact", "--include-ignored", "--nocapture"])
        .env(CHILD_VARIABLE, "1");
    let output = child.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && text.contains("1 passed"), "{text}");
    println!("{text}");
}

/// Restricts the calling thread, and the threads that it spawns later, to its current CPU.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub fn pin_to_one_cpu() {
    super::cpu_count::disable_override();
    // SAFETY: a zeroed `cpu_set_t` is valid, and its size is passed.
    unsafe {
        let mut cpu_set = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu() as usize, &mut cpu_set);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&cpu_set), &cpu_set), 0);
    }
}

/// Switches the process to user 65534 if it runs as root. Call it inside `run_in_subprocess`.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
pub fn drop_privileges() {
    // SAFETY: neither call takes a pointer.
    assert!(unsafe { libc::geteuid() != 0 || libc::setuid(65534) == 0 });
}

/// Builds an example with this test's features, and returns its path.
pub fn build_example(name: &str) -> PathBuf {
    let features = [
        ("tower", cfg!(feature = "tower")),
        ("metrics", cfg!(feature = "metrics")),
        ("serde", cfg!(feature = "serde")),
    ];
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--message-format=json", "--example", name]);
    cargo.args(
        features
            .iter()
            .filter(|(_, is_enabled)| *is_enabled)
            .map(|(name, _)| format!("--features={name}")),
    );
    // Build scripts watch the variables that cargo sets for a test, and would all run again.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG") || name.starts_with("CARGO_MANIFEST"))
    {
        cargo.env_remove(name);
    }
    let output = cargo.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let messages =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    messages
        .filter_map(|message| Some(message.unwrap()["executable"].as_str()?.into()))
        .last()
        .unwrap()
}

/// Kills the child process on drop.
pub struct ChildGuard(pub Child);

impl ChildGuard {
    pub fn send_signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.0.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn wait_for_exit(&mut self) -> ExitStatus {
        super::wait_until(|| self.0.try_wait().unwrap().is_some());
        self.0.wait().unwrap()
    }
}

impl Drop for ChildGuard {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// An example's HTTP server on a free loopback port.
pub struct Server {
    pub process: ChildGuard,
    /// The lines of stdout and stderr.
    pub output: EventLog<String>,
    address: String,
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let (reader, writer) = std::io::pipe().unwrap();
        command.arg("--listen=127.0.0.1:0").stdout(writer.try_clone().unwrap()).stderr(writer);
        let (process, output) = (ChildGuard(command.spawn().unwrap()), EventLog::new());
        // `command` would keep the pipe open.
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let sink = output.clone();
        let lines = BufReader::new(reader).lines();
        std::thread::spawn(move || lines.for_each(|line| sink.push(line.unwrap())));
        super::wait_until(|| !output.get().is_empty());
        let first_line = output.get().remove(0);
        let address = first_line.strip_prefix("listening on http://").expect(&first_line).into();
        Self { process, output, address }
    }

    /// Sends the head of a request whose body has `body_length` bytes.
    pub fn send_head(&self, method_and_path: &str, tenant: &str, body_length: usize) -> TcpStream {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(3 * super::TEST_TIMEOUT)).unwrap();
        let head = format!(
            "{method_and_path} HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\
             X-Tenant: {tenant}\r\nContent-Length: {body_length}\r\n\r\n"
        );
        stream.write_all(head.as_bytes()).unwrap();
        stream
    }

    /// Sends a request with an empty body.
    pub fn send_request(&self, method_and_path: &str) -> TcpStream {
        self.send_head(method_and_path, "test", 0)
    }

    pub fn get(&self, path: &str) -> (u16, String) {
        let response = read_response(self.send_request(&format!("GET {path}")));
        assert!(response.is_complete, "{}", response.head);
        (response.status, String::from_utf8(response.body).unwrap())
    }

    #[track_caller]
    pub fn wait_for_line(&self, parts: &[&str]) {
        super::wait_until(|| self.output.count_matching(parts) > 0);
    }
}

pub struct Response {
    pub status: u16,
    pub head: String,
    pub body: Vec<u8>,
    /// `false` if the body is chunked and the final chunk is missing.
    pub is_complete: bool,
}

/// Reads until the server closes or resets the connection.
pub fn read_response(mut stream: TcpStream) -> Response {
    let mut bytes = Vec::new();
    if let Err(error) = stream.read_to_end(&mut bytes) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
    let (head, mut rest) = split_text(&bytes, b"\r\n\r\n").expect("the response has a head");
    let status = head.split(' ').nth(1).unwrap().parse().unwrap();
    let mut response = Response { status, head: head.into(), body: Vec::new(), is_complete: false };
    if !head.contains("transfer-encoding: chunked") {
        return Response { body: rest.into(), is_complete: true, ..response };
    }
    while let Some((size, data)) = split_text(rest, b"\r\n") {
        let size = usize::from_str_radix(size, 16).unwrap();
        let Some((chunk, next)) = data.split_at_checked(size + 2) else { break };
        response.body.extend_from_slice(&chunk[..size]);
        (response.is_complete, rest) = (size == 0, next);
    }
    response
}

/// Returns the text before the first `separator`, and the bytes after it.
fn split_text<'a>(bytes: &'a [u8], separator: &[u8]) -> Option<(&'a str, &'a [u8])> {
    let index = bytes.windows(separator.len()).position(|window| window == separator)?;
    Some((str::from_utf8(&bytes[..index]).unwrap(), &bytes[index + separator.len()..]))
}
