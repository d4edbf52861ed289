//! The adapters with real files, pipes and sockets, and with tokio's own combinators.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, SeekFrom, Write};
use std::net::{Shutdown, TcpListener, TcpStream};

use futures::{SinkExt, StreamExt, TryStreamExt};
use offramp::*;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncSeekExt, AsyncWriteExt};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec, LinesCodec};
use tokio_util::io::{ReaderStream, StreamReader};

use crate::common::*;
use crate::mock::*;

fn connect_sockets() -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (TcpStream::connect(listener.local_addr().unwrap()).unwrap(), listener.accept().unwrap().0)
}

#[tokio::test]
async fn copy_between_files_needs_only_one_slot() {
    let (pool, directory) = (bounded_builder(1, 0).build().unwrap(), tempfile::tempdir().unwrap());
    let (source, destination) = (directory.path().join("in"), directory.path().join("out"));
    for len in [0, 1, 8 << 10, (3 << 20) + 1] {
        let expected = generate_bytes(len);
        fs::write(&source, &expected).unwrap();
        let mut reader = pool.reader(File::open(&source).unwrap());
        let mut writer = pool.writer(BufWriter::new(File::create(&destination).unwrap()));
        assert_eq!(tokio::io::copy(&mut reader, &mut writer).await.unwrap(), len as u64);
        assert!(fs::read(&destination).unwrap() == expected);
    }
}

#[tokio::test]
async fn file_can_be_patched_and_read_back() {
    let pool = ThreadPool::io();
    let mut writer = pool.writer(tempfile::tempfile().unwrap());
    writer.write_all(b"????body\nend\n").await.unwrap();
    writer.rewind().await.unwrap();
    writer.write_all(b"head").await.unwrap();
    let mut reader = pool.reader(writer.into_inner().await.unwrap());
    let mut line = String::new();
    reader.read_line(&mut line).await.unwrap();
    assert_eq!(reader.seek(SeekFrom::Current(-9)).await.unwrap(), 0);
    reader.read_line(&mut line).await.unwrap();
    assert_eq!(line, "body\nheadbody\n");
}

#[tokio::test]
async fn reader_follows_a_file_that_grows_after_its_end() {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    let (mut reader, mut text) = (ThreadPool::io().reader(file.reopen().unwrap()), String::new());
    for part in ["one", "two"] {
        file.write_all(part.as_bytes()).unwrap();
        reader.read_to_string(&mut text).await.unwrap();
    }
    assert_eq!(text, "onetwo");
}

#[tokio::test]
async fn line_codec_makes_round_trips_through_a_pipe() {
    let (pool, (pipe_reader, pipe_writer)) = (ThreadPool::io(), io::pipe().unwrap());
    let mut sink = FramedWrite::new(pool.writer(pipe_writer), LinesCodec::new());
    let mut lines = FramedRead::new(pool.reader(pipe_reader), LinesCodec::new());
    for number in 0..200 {
        sink.send(number.to_string()).await.unwrap();
        assert_eq!(lines.try_next().await.unwrap(), Some(number.to_string()));
    }
    drop(sink);
    assert!(lines.next().await.is_none());
}

#[tokio::test]
async fn writing_to_a_closed_pipe_fails() {
    let mut writer = ThreadPool::io().writer(io::pipe().unwrap().1);
    let result = tokio::io::copy(&mut tokio::io::repeat(0), &mut writer).await;
    assert_eq!(result.unwrap_err().kind(), io::ErrorKind::BrokenPipe);
}

#[tokio::test(flavor = "multi_thread")]
async fn length_delimited_frames_cross_a_socket() {
    let (pool, (client, server)) = (ThreadPool::io(), connect_sockets());
    let frames: Vec<_> = (0..21).map(|power| generate_bytes((1 << power) - 1)).collect();
    let mut sink = FramedWrite::new(pool.writer(client), LengthDelimitedCodec::new());
    let received = FramedRead::new(pool.reader(server), LengthDelimitedCodec::new());
    let receiver = tokio::spawn(received.map_ok(Vec::from).try_collect::<Vec<_>>());
    for frame in &frames {
        sink.send(tokio_util::bytes::Bytes::from(frame.clone())).await.unwrap();
    }
    sink.into_inner().into_inner().await.unwrap().shutdown(Shutdown::Write).unwrap();
    assert!(receiver.await.unwrap().unwrap() == frames);
}

#[tokio::test]
async fn reader_stream_reports_an_error_after_the_data() {
    let expected = generate_bytes(100_000);
    let fail = |_, index| if index < 10 { Ok(10_000) } else { Err(io::ErrorKind::TimedOut.into()) };
    let (mock, probe) = create_mock(expected.clone(), fail);
    let mut reader = StreamReader::new(ReaderStream::new(ThreadPool::io().reader(mock)));
    let mut actual = Vec::new();
    assert_eq!(reader.read_to_end(&mut actual).await.unwrap_err().kind(), io::ErrorKind::TimedOut);
    assert!(actual == expected[..probe.get_position()]);
}

#[tokio::test]
async fn dropping_a_stream_interrupts_a_socket_read_through_on_cancel() {
    let (pool, (mut client, server)) = (build_fixed_pool(1), connect_sockets());
    let mut lines = BufReader::new(server.try_clone().unwrap()).lines();
    let mut stream = pool.stream(std::iter::from_fn(move || {
        let socket = server.try_clone().unwrap();
        let _guard = current::on_cancel(move || _ = socket.shutdown(Shutdown::Both)).ok()?;
        lines.next()
    }));
    client.write_all(b"hello\n").unwrap();
    assert_eq!(stream.try_next().await.unwrap().unwrap().unwrap(), "hello");
    drop(stream);
    wait_until_idle(&pool);
}
