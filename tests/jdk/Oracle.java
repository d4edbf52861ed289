import java.io.*;
import java.util.*;
import java.util.concurrent.*;
import java.util.concurrent.locks.*;
import java.util.function.BooleanSupplier;

/** Runs steps from standard input on a real ThreadPoolExecutor, and prints its state after each. */
public class Oracle {
    static final Thread MAIN = Thread.currentThread();
    static final SortedMap<Integer, Task> running = new ConcurrentSkipListMap<>();
    static final List<Thread> threads = new CopyOnWriteArrayList<>();
    static ThreadPoolExecutor pool;
    static int saturated;

    record Task(int id, Semaphore latch) implements Runnable {
        public void run() {
            if (Thread.currentThread() != MAIN) {
                running.put(id, this);
                latch.acquireUninterruptibly();
                running.remove(id);
            }
        }
    }

    public static void main(String[] arguments) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = input.readLine()) != null; ) {
            String result = runStep(line.split(" "));
            waitUntil(Oracle::isQuiescent);
            String state = pool.isTerminated() ? "terminated" : pool.isShutdown() ? "closed" : "open";
            System.out.printf("%s; %s, %d threads, largest %d, running %s, %d queued, %d saturated%n", result, state,
                pool.getPoolSize(), pool.getLargestPoolSize(), running.keySet(), pool.getQueue().size(), saturated);
        }
        System.exit(0);
    }

    static void waitUntil(BooleanSupplier condition) {
        long deadline = System.nanoTime() + TimeUnit.SECONDS.toNanos(20);
        while (!condition.getAsBoolean()) {
            if (System.nanoTime() - deadline > 0) {
                System.err.println("not quiescent within 20 s: " + pool);
                System.exit(1);
            }
            Thread.yield();
        }
    }

    static String runStep(String[] tokens) {
        int n = tokens.length > 1 ? Integer.parseInt(tokens[1]) : 0;
        switch (tokens[0]) {
            case "new" -> createPool(n, Integer.parseInt(tokens[2]), Integer.parseInt(tokens[3]), tokens[4]);
            case "submit" -> {
                var task = new Task(n, new Semaphore(0));
                int before = saturated;
                pool.execute(task);
                waitUntil(() -> saturated > before || running.containsKey(n) || pool.getQueue().contains(task));
            }
            case "finish" -> {
                running.get(n).latch.release();
                waitUntil(() -> !running.containsKey(n));
            }
            case "core" -> pool.setCorePoolSize(n);
            case "max" -> pool.setMaximumPoolSize(n);
            case "prestart" -> { return "" + pool.prestartAllCoreThreads(); }
            case "shutdown" -> pool.shutdown();
            case "shutdown_now" -> { return "" + pool.shutdownNow().stream().map(task -> ((Task) task).id).toList(); }
            default -> throw new IllegalArgumentException(tokens[0]);
        }
        return "";
    }

    static void createPool(int core, int max, int bound, String policyName) {
        if (pool != null) {
            pool.shutdownNow();
            running.values().forEach(task -> task.latch.release());
            waitUntil(pool::isTerminated);
        }
        BlockingQueue<Runnable> queue =
            bound == 0 ? new SynchronousQueue<>() : new LinkedBlockingQueue<>(bound < 0 ? Integer.MAX_VALUE : bound);
        RejectedExecutionHandler policy = switch (policyName) {
            case "DiscardOldest" -> new ThreadPoolExecutor.DiscardOldestPolicy();
            case "CallerRuns" -> new ThreadPoolExecutor.CallerRunsPolicy();
            default -> new ThreadPoolExecutor.DiscardPolicy();
        };
        ThreadFactory factory = worker -> {
            var thread = new Thread(worker);
            threads.add(thread);
            return thread;
        };
        saturated = 0;
        threads.clear();
        pool = new ThreadPoolExecutor(core, max, 1, TimeUnit.HOURS, queue, factory, (task, full) -> {
            saturated++;
            policy.rejectedExecution(task, full);
        });
    }

    /** Returns true if every thread is blocked on a latch, or idle with no task to take and no reason to exit. */
    static boolean isQuiescent() {
        int alive = 0;
        for (Thread thread : threads) {
            var state = thread.getState();
            if (state == Thread.State.TERMINATED) continue;
            if (state == Thread.State.RUNNABLE || state == Thread.State.BLOCKED) return false;
            boolean waitsForLock = LockSupport.getBlocker(thread) instanceof AbstractQueuedSynchronizer blocker
                && blocker.getClass().getEnclosingClass() != Semaphore.class;
            if (waitsForLock || thread.isInterrupted()) return false;
            if (state == Thread.State.WAITING || state == Thread.State.TIMED_WAITING) alive++;
        }
        int idle = alive - running.size();
        boolean idleHasWork = !pool.getQueue().isEmpty() || pool.isShutdown() || alive > pool.getMaximumPoolSize();
        return alive == pool.getPoolSize() && pool.getActiveCount() == running.size() && (idle == 0 || !idleHasWork)
            && running.size() + pool.getQueue().size() + pool.getCompletedTaskCount() == pool.getTaskCount();
    }
}
