/* Loaded into every process of a trial through LD_PRELOAD. __init__.py builds it and sets its variables.
 *
 * It is not what protects the user's files: the sandbox is. It lets native code, shells and child processes
 * write where the sandbox would refuse them, and read back what they wrote.
 */

#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

_Static_assert(sizeof(long) == 8, "each function is taken to be the same as its 64-bit twin");

#ifndef RENAME_NOREPLACE
#define RENAME_NOREPLACE 1
#endif

typedef const char *Path;

#define EXPORTED __attribute__((visibility("default")))

/* Takes the place of the C library's `name`, under a name of its own so that the headers do not matter. */
#define HOOK(type, name, parameters)                      \
    static void *next_##name __attribute__((unused));     \
    EXPORTED type hook_##name parameters __asm__(#name);  \
    type hook_##name parameters
#define NEXT(name) ((__typeof__(&hook_##name))looked_up(&next_##name, #name))

static void *looked_up(void **function, const char *name) {
    if (!*function) *function = dlsym(RTLD_NEXT, name);
    return *function;
}

#include "paths.h"
#include "changes.h"
#include "files.h"
#include "programs.h"

/* A copy, since a program may write its title over its environment. */
static const char *setting(const char *name) {
    const char *value = value_in(environ, name);
    return strdup(value ? value : "");
}

__attribute__((constructor)) static void set_up(void) {
    if (!value_in(environ, "OUTPACE_DIVERTED")) return;
    const char *names = setting("OUTPACE_KEPT");
    size_t used = 0;
    for (char **entry = environ; *entry && used < MOST_KEPT - 1; entry++)
        if (is_listed(names, *entry, strcspn(*entry, "="))) kept[used++] = strdup(*entry);
    writable = setting("OUTPACE_WRITABLE");
    project = setting("OUTPACE_PROJECT");
    project_copy = setting("OUTPACE_COPY");
    library = setting("OUTPACE_LIBRARY");
    screen = setting("OUTPACE_SCREEN");
    managers = setting("OUTPACE_MANAGERS");
    root = setting("OUTPACE_DIVERTED");
    keep_probe_on_path(setting("OUTPACE_PROBE_PATH"));
    /* Looked up now, since they are called after vfork. */
    (void)NEXT(execve);
    (void)NEXT(execvpe);
    (void)NEXT(chdir);
}
