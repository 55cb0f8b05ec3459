#include "gateway/cli/supervisor.h"

#include <math.h>
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/clock.h"
#include "common/log.h"
#include "gateway/cli/process.h"

enum {
    FIRST_PAUSE_MS = 100,
    LONGEST_PAUSE_MS = 30000,
    STEADY_MS = 30000, /* a child that ran this long is not in a crash loop */
    GRACE_MS = 30000,
    ECHO_MS = 1000, /* timeout(1) signals both us and our group, which is one request to stop */
};

struct supervisor {
    struct child *children;
    size_t count;
    bool on_terminal;
    bool stopping;
    double stopping_since_ms;
    const struct child *culprit; /* whose failure ended the service, or NULL */
};

static bool is_alive(const struct child *child)
{
    return child->state == CHILD_RUNNING || child->state == CHILD_ENDING;
}

static bool all_down(const struct child *children, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (children[i].state != CHILD_DOWN)
            return false;
    }
    return true;
}

static void set_state(struct child *child, enum child_state state, double delay_ms)
{
    child->state = state;
    child->deadline_ms = clock_now_ms() + delay_ms;
}

static void restart_later(struct child *child, const char *reason)
{
    bool steady = clock_now_ms() - child->started_ms >= STEADY_MS;
    child->pause_ms = MIN(MAX(steady ? 0 : child->pause_ms * 2, FIRST_PAUSE_MS), LONGEST_PAUSE_MS);
    log_warning("%s: %s; starting it again in %.1f s", child->name, reason, child->pause_ms / 1e3);
    set_state(child, CHILD_WAITING, child->pause_ms);
}

static void start(struct child *child)
{
    struct error error;
    child->started_ms = clock_now_ms();
    child->pid = process_start(&child->command, &error);
    if (child->pid < 0) {
        restart_later(child, error.message);
        return;
    }
    child->starts++;
    set_state(child, CHILD_RUNNING, INFINITY);
    log_info("started %s as process %d", child->name, (int)child->pid);
}

static void ask_to_end(struct child *child)
{
    if (child->state == CHILD_RUNNING) {
        kill(child->pid, SIGTERM);
        set_state(child, CHILD_ENDING, GRACE_MS);
    }
}

/* Asked a second time, it no longer waits for a clean stop. */
static void stop_all(struct supervisor *supervisor)
{
    if (!supervisor->stopping)
        supervisor->stopping_since_ms = clock_now_ms();
    else if (clock_now_ms() - supervisor->stopping_since_ms < ECHO_MS)
        return;
    for (size_t i = 0; i < supervisor->count; i++) {
        struct child *child = &supervisor->children[i];
        if (!is_alive(child))
            set_state(child, CHILD_DOWN, INFINITY);
        else if (supervisor->stopping)
            set_state(child, CHILD_ENDING, 0);
        else
            ask_to_end(child);
    }
    supervisor->stopping = true;
}

/* A mistake in the first start ends the service. A later one, such as a template that was edited
 * badly before a SIGHUP, must not cost the workers' caches. */
static void give_up_on(struct supervisor *supervisor, struct child *child)
{
    set_state(child, CHILD_DOWN, INFINITY);
    if (child->starts == 1 || all_down(supervisor->children + 1, supervisor->count - 1)) {
        supervisor->culprit = child;
        stop_all(supervisor);
    } else if (child == supervisor->children) {
        log_error("%s stays down: mend the cause, then send SIGHUP to process %d", child->name,
                  (int)getpid());
    } else {
        log_error("%s stays down; the other workers go on", child->name);
    }
}

static void on_end(struct supervisor *supervisor, struct child *child, int status)
{
    if (supervisor->stopping) {
        set_state(child, CHILD_DOWN, INFINITY);
    } else if (child->state == CHILD_ENDING) {
        set_state(child, CHILD_WAITING, 0);
    } else if (WIFSIGNALED(status)) {
        restart_later(child, strsignal(WTERMSIG(status)));
    } else if (WEXITSTATUS(status) == EXIT_DO_NOT_RESTART) {
        give_up_on(supervisor, child);
    } else {
        char reason[32];
        snprintf(reason, sizeof reason, "exit status %d", WEXITSTATUS(status));
        restart_later(child, reason);
    }
}

/* As a container's first process, this also collects strangers. */
static void collect_children(struct supervisor *supervisor)
{
    int status;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        for (size_t i = 0; i < supervisor->count; i++) {
            struct child *child = &supervisor->children[i];
            if (is_alive(child) && child->pid == pid)
                on_end(supervisor, child, status);
        }
    }
}

static void on_hang_up(struct supervisor *supervisor)
{
    struct child *gateway = &supervisor->children[0];
    if (supervisor->stopping)
        return;
    if (supervisor->on_terminal && !isatty(STDERR_FILENO)) {
        /* The signal's older meaning: the terminal was closed. */
        stop_all(supervisor);
        return;
    }
    log_info("restarting the gateway");
    if (is_alive(gateway))
        ask_to_end(gateway);
    else
        set_state(gateway, CHILD_WAITING, 0);
}

/* Returns the earliest deadline that is left. */
static double meet_deadlines(struct supervisor *supervisor)
{
    double next_ms = INFINITY;
    for (size_t i = 0; i < supervisor->count; i++) {
        struct child *child = &supervisor->children[i];
        bool due = child->deadline_ms <= clock_now_ms();
        if (due && child->state == CHILD_WAITING) {
            start(child);
        } else if (due) {
            log_warning("%s has not stopped; killing it", child->name);
            kill(child->pid, SIGKILL);
            child->deadline_ms = INFINITY;
        }
        next_ms = MIN(next_ms, child->deadline_ms);
    }
    return next_ms;
}

/* Returns the signal, or -1 at the deadline. */
static int wait_for_signal(const sigset_t *signals, double deadline_ms)
{
    if (isinf(deadline_ms))
        return sigwaitinfo(signals, NULL);
    long wait_ms = lround(fmax(deadline_ms - clock_now_ms(), 0)) + 1;
    return sigtimedwait(signals, NULL,
                        &(struct timespec){wait_ms / 1000, wait_ms % 1000 * 1000000});
}

bool supervisor_run(struct child *children, size_t count, struct error *error)
{
    /* SIGPIPE is among them so that a log's reader who leaves does not end the service. */
    static const int handled[] = {SIGCHLD, SIGHUP, SIGINT, SIGPIPE, SIGTERM};
    sigset_t signals;
    sigemptyset(&signals);
    for (size_t i = 0; i < COUNT_OF(handled); i++)
        sigaddset(&signals, handled[i]);
    sigprocmask(SIG_BLOCK, &signals, NULL);

    struct supervisor supervisor = {children, count, .on_terminal = isatty(STDERR_FILENO)};
    while (!all_down(children, count)) {
        int received = wait_for_signal(&signals, meet_deadlines(&supervisor));
        if (received == SIGCHLD) {
            collect_children(&supervisor);
        } else if (received == SIGHUP) {
            on_hang_up(&supervisor);
        } else if (received == SIGINT || received == SIGTERM) {
            log_info("stopping");
            stop_all(&supervisor);
        }
    }
    return !supervisor.culprit ||
           error_input(error, "stopped, since %s cannot run", supervisor.culprit->name);
}
