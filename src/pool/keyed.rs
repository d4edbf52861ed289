//! One concurrency limit for each key.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::fmt;
use std::hash::{BuildHasher, Hash, RandomState};
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use super::join_handle::JoinHandle;
use super::task_builder::TaskBuilder;
use super::thread_pool::ThreadPool;
use crate::engine::Limit;
use crate::scheduler::RETAINED_CAPACITY;
use crate::stats::LimitStats;
use crate::util::panic::drop_user_value;
use crate::util::sync::Mutex;

impl ThreadPool {
    /// Returns a view of this pool that has at most `max_concurrency` tasks in flight for each key.
    /// 0 means 1.
    pub fn keyed<K: Hash + Eq + Clone + Send + 'static>(
        &self,
        max_concurrency: usize,
    ) -> KeyedPool<K> {
        let keys = Arc::new(KeyMap { hasher: RandomState::new(), buckets: Mutex::default() });
        KeyedPool {
            pool: self.clone(),
            keys,
            max_concurrency: max_concurrency.max(1),
            max_pending: usize::MAX,
        }
    }
}

/// A [`LimitedPool`](crate::LimitedPool) for each key, from [`ThreadPool::keyed`]: for tenants, or for
/// per-entity ordering. Clones share the limits, and keep the pool open.
///
/// A key holds at most `max_concurrency` slots, so busy keys alternate and one key's flood does not
/// delay the others. A key with no tasks uses no memory.
///
/// ```
/// # #[tokio::main] async fn main() -> Result<(), offramp::Error> {
/// let tenants = offramp::ThreadPool::io().keyed::<String>(4).max_pending(100);
/// let report = tenants.submit("acme".into(), || "report").await?;
/// # Ok(()) }
/// ```
pub struct KeyedPool<K> {
    pool: ThreadPool,
    keys: Arc<KeyMap<K>>,
    max_concurrency: usize,
    max_pending: usize,
}

/// Indexed by each key's hash, so that removing a key or resizing calls no user code.
struct KeyMap<K> {
    hasher: RandomState,
    buckets: Mutex<HashMap<u64, Bucket<K>>>,
}

type Bucket<K> = SmallVec<(K, Weak<Limit>), 1>;

/// Owned by a key's limit. Removes the key when the last task or builder drops that limit.
struct KeyGuard<K> {
    keys: Arc<KeyMap<K>>,
    hash: u64,
}

impl<K> Drop for KeyGuard<K> {
    fn drop(&mut self) {
        let mut buckets = self.keys.buckets.lock();
        let Entry::Occupied(mut bucket) = buckets.entry(self.hash) else { return };
        let index = bucket.get().iter().position(|(_, limit)| limit.strong_count() == 0);
        let removed = index.map(|index| bucket.get_mut().swap_remove(index));
        if bucket.get().is_empty() {
            bucket.remove();
        }
        let required_capacity = buckets.len().max(RETAINED_CAPACITY);
        if buckets.capacity() > 8 * required_capacity {
            buckets.shrink_to(2 * required_capacity);
        }
        drop(buckets);
        drop_user_value(removed);
    }
}

fn find_limit<K: Eq>(bucket: Option<&Bucket<K>>, key: &K) -> Option<Arc<Limit>> {
    bucket?.iter().filter(|(other, _)| other == key).find_map(|(_, limit)| limit.upgrade())
}

impl<K: Hash + Eq + Clone + Send + 'static> KeyedPool<K> {
    /// As [`LimitedPool::max_pending`](crate::LimitedPool::max_pending), for each key.
    #[must_use]
    pub fn max_pending(mut self, count: usize) -> Self {
        self.max_pending = count;
        self
    }

    /// As [`ThreadPool::submit`], under the limit of `key`.
    #[inline(always)]
    #[track_caller]
    pub fn submit<F, T>(&self, key: K, task: F) -> JoinHandle<T>
    where
        F: FnOnce() -> T + Send + 'static,
        T: Send + 'static,
    {
        self.task(key).submit(task)
    }

    /// As [`ThreadPool::task`], under the limit of `key`.
    pub fn task(&self, key: K) -> TaskBuilder<'_> {
        let hash = self.keys.hasher.hash_one(&key);
        let mut buckets = self.keys.buckets.lock();
        // No closure takes `key`, so an unused one is dropped after unlocking.
        let limit = if let Some(limit) = find_limit(buckets.get(&hash), &key) {
            limit
        } else {
            let guard = Box::new(KeyGuard { keys: self.keys.clone(), hash });
            let limit = Limit::new(self.pool.shared().clone(), self.max_concurrency, Some(guard));
            buckets.entry(hash).or_default().push((key, Arc::downgrade(&limit)));
            limit
        };
        drop(buckets);
        TaskBuilder::new(self.pool.shared(), Some((limit, self.max_pending)))
    }

    /// Returns the in-flight and pending counts of `key`.
    pub fn stats(&self, key: &K) -> LimitStats {
        let hash = self.keys.hasher.hash_one(key);
        let limit = find_limit(self.keys.buckets.lock().get(&hash), key);
        limit.map(|limit| limit.get_stats()).unwrap_or_default()
    }

    /// Returns the number of keys that have a task, a permit or a builder. It takes time in proportion
    /// to that number.
    pub fn key_count(&self) -> usize {
        self.keys.buckets.lock().values().map(SmallVec::len).sum()
    }
}

impl<K> Clone for KeyedPool<K> {
    fn clone(&self) -> Self {
        Self { pool: self.pool.clone(), keys: self.keys.clone(), ..*self }
    }
}

impl<K> fmt::Debug for KeyedPool<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KeyedPool")
            .field("pool", &self.pool)
            .field("max_concurrency", &self.max_concurrency)
            .finish_non_exhaustive()
    }
}
