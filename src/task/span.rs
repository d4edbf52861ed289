//! The `tracing` spans that a task runs in.

use tracing::level_filters::LevelFilter;
use tracing::{Span, dispatcher};

use crate::info::TaskInfo;
use crate::util::panic::{catch_panic, drop_user_value};

/// tokio-console lists spans of this name, and counts each entry as a poll of that task.
const CONSOLE_SPAN_NAME: &str = "runtime.spawn";

/// The task's own span for tokio-console, and its submitter's span.
#[derive(Default)]
pub(super) struct TaskSpans([Option<Span>; 2]);

impl TaskSpans {
    /// Returns `None` if there is no span to enter.
    #[inline]
    pub(super) fn capture(get_info: impl FnOnce() -> TaskInfo) -> Option<Self> {
        (LevelFilter::current() != LevelFilter::OFF).then(|| Self::capture_enabled(&get_info()))?
    }

    fn capture_enabled(task: &TaskInfo) -> Option<Self> {
        let console = catch_panic(|| {
            tracing::trace_span!(
                target: "runtime::offramp",
                parent: None,
                CONSOLE_SPAN_NAME,
                kind = %"blocking",
                task.name = %task.name().unwrap_or_default(),
                task.id = task.id().as_u64(),
                loc.file = task.location().file(),
                loc.line = task.location().line(),
                loc.col = task.location().column(),
            )
        });
        let is_user_span =
            |span: &Span| span.metadata().is_some_and(|span| span.name() != CONSOLE_SPAN_NAME);
        let submitter = catch_panic(|| Some(Span::current()).filter(is_user_span)).flatten();
        Self([console.filter(|span| !span.is_disabled()), submitter]).take()
    }

    /// Returns `None` if there is no span to enter.
    #[inline]
    pub(super) fn take(&mut self) -> Option<Self> {
        self.0.iter().any(Option::is_some).then(|| std::mem::take(self))
    }

    /// Calls `function` inside the spans, and closes them.
    pub(super) fn run_in_spans<R>(&mut self, function: impl FnOnce() -> R) -> R {
        // A subscriber may be local to the submitter's thread. It must be the default one for its
        // span to be current, and for a closing span to release its parent.
        let set_subscriber = |span: &Span| {
            let is_current = || {
                dispatcher::get_default(|current| current.current_span().id() == span.id().as_ref())
            };
            (!is_current()).then(|| {
                span.with_subscriber(|(_, subscriber)| dispatcher::set_default(subscriber))
            })
        };
        let entered = self.0.each_mut().map(|span| catch_panic(|| span.take().map(Span::entered))?);
        let innermost = entered.iter().flatten().last();
        let subscriber_guard = innermost.and_then(|span| catch_panic(|| set_subscriber(span)));
        let output = function();
        entered.into_iter().rev().for_each(drop_user_value);
        drop_user_value(subscriber_guard);
        output
    }
}

impl Drop for TaskSpans {
    fn drop(&mut self) {
        for span in self.0.iter_mut().filter_map(Option::take) {
            let subscriber = span.with_subscriber(|(_, subscriber)| subscriber.clone());
            catch_panic(|| {
                dispatcher::with_default(&subscriber.unwrap_or_default(), || drop(span))
            });
        }
    }
}
