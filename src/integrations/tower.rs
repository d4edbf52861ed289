//! A pool as a tower `Service`.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use tower_service::Service;

use crate::error::Error;
use crate::pool::{JoinHandle, Permit, Reserve, ThreadPool};

impl ThreadPool {
    /// A tower service that calls `handler` on the pool, and is ready when the pool has a free slot.
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> Result<(), tower::BoxError> {
    /// use tower::{ServiceBuilder, ServiceExt};
    ///
    /// let pool = offramp::ThreadPool::cpu();
    /// let service = ServiceBuilder::new().load_shed().service(pool.service(|n: u64| n * n));
    /// assert_eq!(service.oneshot(7).await?, 49);
    /// # Ok(()) }
    /// ```
    #[track_caller]
    pub fn service<F, Req, Res>(&self, handler: F) -> PoolService<F>
    where
        F: Fn(Req) -> Res + Send + Sync + 'static,
    {
        PoolService::new(self.clone(), Arc::new(handler), Location::caller())
    }
}

/// The service of [`ThreadPool::service`]. It keeps its pool open.
///
/// It holds a slot from the `poll_ready` that is ready until the `call`. A clone starts with none. A
/// service that was not ready and is not polled again, as under `load_shed`, keeps none: the slot that
/// it is woken for is only leased to it, and another caller can take it. A service that loses its
/// lease keeps its position, and its next lease lasts twice as long.
///
/// Dropping a response future, as `timeout` does, aborts its task.
pub struct PoolService<F> {
    pool: ThreadPool,
    handler: Arc<F>,
    location: &'static Location<'static>,
    reserve: Option<Reserve>,
    permit: Option<Permit>,
}

impl<F> PoolService<F> {
    fn new(pool: ThreadPool, handler: Arc<F>, location: &'static Location<'static>) -> Self {
        Self { pool, handler, location, reserve: None, permit: None }
    }
}

impl<F, Req, Res> Service<Req> for PoolService<F>
where
    F: Fn(Req) -> Res + Send + Sync + 'static,
    Req: Send + 'static,
    Res: Send + 'static,
{
    type Response = Res;
    type Error = Error;
    type Future = JoinHandle<Res>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.permit.is_none() {
            // The cooperative budget is not used, because `load_shed` reads any `Pending` as overload.
            let reserve =
                self.reserve.get_or_insert_with(|| Reserve::new(self.pool.shared().clone(), true));
            let result = ready!(reserve.poll_permit(cx.waker()));
            self.reserve = None;
            self.permit = Some(result?);
        }
        Poll::Ready(Ok(()))
    }

    /// # Panics
    ///
    /// Unless `poll_ready` has been ready since the last call.
    fn call(&mut self, request: Req) -> JoinHandle<Res> {
        let permit =
            self.permit.take().expect("`PoolService::call` called before `poll_ready` was ready");
        let handler = self.handler.clone();
        permit.submit_from(self.location, move || handler(request)).abort_on_drop()
    }
}

impl<F> Clone for PoolService<F> {
    fn clone(&self) -> Self {
        Self::new(self.pool.clone(), self.handler.clone(), self.location)
    }
}

impl<F> fmt::Debug for PoolService<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PoolService")
            .field("pool", &self.pool)
            .field("ready", &self.permit.is_some())
            .finish()
    }
}
