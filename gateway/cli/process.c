#include "gateway/cli/process.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "common/log.h"

__attribute__((noreturn)) static void become(const struct string_list *command, pid_t parent,
                                             int output_fd)
{
    sigset_t none;
    sigemptyset(&none);
    setpgid(0, 0);
    /* Outside the terminal's foreground group, a log line could otherwise stop the child. */
    signal(SIGTTOU, SIG_IGN);
    signal(SIGTERM, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (getppid() != parent)
        _exit(EXIT_FAILURE);

    dup2(output_fd, STDOUT_FILENO);
    execv(command->items[0], (char **)command->items);
    log_error("cannot run %s: %s", command->items[0], strerror(errno));
    _exit(EXIT_DO_NOT_RESTART);
}

static pid_t start(const struct string_list *command, int output_fd, struct error *error)
{
    pid_t parent = getpid();
    pid_t child = fork();
    if (child == 0)
        become(command, parent, output_fd);
    if (child < 0)
        error_system(error, "cannot start %s: %s", command->items[0], strerror(errno));
    return child;
}

pid_t process_start(const struct string_list *command, struct error *error)
{
    return start(command, STDOUT_FILENO, error);
}

bool process_capture(const struct string_list *command, struct buffer *output, struct error *error)
{
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return error_system(error, "cannot make a pipe: %s", strerror(errno));
    pid_t child = start(command, ends[1], error);
    close(ends[1]);

    char chunk[256];
    for (ssize_t length; (length = read(ends[0], chunk, sizeof chunk)) > 0;)
        buffer_append(output, chunk, (size_t)length);
    close(ends[0]);

    int status;
    if (child < 0)
        return false;
    if (waitpid(child, &status, 0) != child || status != 0)
        return error_input(error, "%s failed", command->items[0]);
    return !output->failed || error_no_memory(error);
}
