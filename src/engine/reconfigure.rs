//! Changing a running pool's `Config`.

use std::mem;
use std::sync::Arc;

use super::metrics::Event;
use super::shared::Shared;
use crate::config::Config;
use crate::scheduler::{Grants, Limits, SpawnReason};
use crate::util::sync::atomic::{Ordering::SeqCst, fence};
use crate::util::time::Timestamp;

impl Shared {
    /// Returns the config and its version.
    pub(crate) fn get_config(&self) -> (Config, u64) {
        self.config.lock().clone()
    }

    /// Applies a valid `config`. Returns `false` if the config has changed since `version`.
    pub(crate) fn try_set_config(self: &Arc<Self>, mut config: Config, version: u64) -> bool {
        let (limits, mut grants) = (Limits::new(&config), Grants::new());
        let mut current = self.config.lock();
        if current.1 != version {
            return false;
        }
        self.queue_timeout.store(config.queue_timeout);
        let is_new_target = self.shedder.set_target(config.target_queue_delay);
        self.pending.lock().max_waiting = limits.max_waiting;
        let parallelism = self.workers.get_parallelism();
        let queued_count = self.lock_capacity(&mut grants, |capacity| {
            self.workers.set_limits(limits);
            capacity.set_limits(limits);
            capacity.get_admitted_count().saturating_sub(parallelism)
        });
        // The old config may own a custom policy, so it is dropped after unlocking.
        mem::swap(&mut current.0, &mut config);
        current.1 += 1;
        drop(current);

        let unstarted_count = queued_count + grants.task_count;
        self.apply_grants(grants);
        self.spawn_workers(unstarted_count, SpawnReason::Resize);
        // Idle workers take new tasks, recompute their timeouts, or exit.
        self.idle.notify_many(usize::MAX);
        fence(SeqCst);
        self.notify_worker_if_queued();
        if is_new_target && self.shedder.get_target().is_some() {
            self.list_unstarted_tasks().iter().for_each(|task| self.track_queue_delay(task));
            self.arm_timer(Timestamp::MIN);
        }
        self.record_metrics(Event::Changed);
        true
    }
}
