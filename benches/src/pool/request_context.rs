//! A task-local request id, as a service propagates to its blocking tasks.

tokio::task_local! {
    static REQUEST_ID: u64;
}

/// Calls `submit` as a request handler would.
pub fn enter_request<T>(submit: impl FnOnce() -> T) -> T {
    REQUEST_ID.sync_scope(1, submit)
}

pub fn capture_id() -> u64 {
    REQUEST_ID.get()
}

pub fn restore_id<T>(id: u64, task: impl FnOnce() -> T) -> T {
    REQUEST_ID.sync_scope(id, task)
}
