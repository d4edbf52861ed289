//! The signals that ask a service to stop.

use std::io;
use std::task::{Context, Poll};

/// Listens for SIGTERM and Ctrl-C from this call on, and returns a future that is ready at the first.
///
/// From then on, those signals no longer end the process by themselves. On Windows it listens for
/// Ctrl-C, Ctrl-Break, console close and system shutdown.
///
/// ```no_run
/// # #[tokio::main] async fn main() -> std::io::Result<()> {
/// # let pool = offramp::ThreadPool::io();
/// offramp::shutdown_signal()?.await;
/// pool.shutdown_timeout(std::time::Duration::from_secs(10)).await;
/// # Ok(()) }
/// ```
///
/// # Errors
///
/// Outside a tokio runtime, or if a handler cannot be installed.
///
/// # Panics
///
/// On a runtime that was built without its I/O driver.
pub fn shutdown_signal() -> io::Result<impl Future<Output = ()> + Send + 'static> {
    tokio::runtime::Handle::try_current().map_err(io::Error::other)?;
    #[cfg(unix)]
    let mut listeners = {
        use tokio::signal::unix::{SignalKind, signal};
        [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]
    };
    #[cfg(unix)]
    let mut poll_signals =
        move |cx: &mut Context<'_>| listeners.each_mut().map(|listener| listener.poll_recv(cx));
    #[cfg(windows)]
    let mut poll_signals = {
        use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close, ctrl_shutdown};
        let mut listeners = (ctrl_c()?, ctrl_break()?, ctrl_close()?, ctrl_shutdown()?);
        move |cx: &mut Context<'_>| {
            let (interrupt, ctrl_break, close, shutdown) = &mut listeners;
            [
                interrupt.poll_recv(cx),
                ctrl_break.poll_recv(cx),
                close.poll_recv(cx),
                shutdown.poll_recv(cx),
            ]
        }
    };
    Ok(std::future::poll_fn(move |cx| {
        if poll_signals(cx).iter().any(Poll::is_ready) { Poll::Ready(()) } else { Poll::Pending }
    }))
}
