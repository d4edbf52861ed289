//! Disconnects clients that stop reading.

use std::io;
use std::net::SocketAddr;
use std::pin::Pin;
use std::time::Duration;

use axum::serve::Listener;
use tokio::net::{TcpListener, TcpStream};
use tokio_io_timeout::TimeoutWriter;

/// The body of a stalled response is not polled, so its timeout has to be on the socket.
pub struct WriteTimeoutListener {
    listener: TcpListener,
    timeout: Duration,
}

impl WriteTimeoutListener {
    pub fn new(listener: TcpListener, timeout: Duration) -> Self {
        Self { listener, timeout }
    }
}

impl Listener for WriteTimeoutListener {
    type Io = Pin<Box<TimeoutWriter<TcpStream>>>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, SocketAddr) {
        let (socket, address) = Listener::accept(&mut self.listener).await;
        let mut socket = TimeoutWriter::new(socket);
        socket.set_timeout(Some(self.timeout));
        (Box::pin(socket), address)
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }
}
