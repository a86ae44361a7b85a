/* Starting a program: it keeps the trial's variables, and a package manager goes through its screen. */

#define MOST_KEPT 64
static char *kept[MOST_KEPT]; /* NAME=value, as this process got them */
static const char *library = "";
static const char *screen = "";
static const char *managers = ""; /* names, between colons */

typedef struct {
    const char *path;
    char *const *words;
    char *const *variables;
    pid_t *child; /* this and the next two are posix_spawn's */
    const void *actions;
    const void *attributes;
} Start;

static size_t count(char *const *list) {
    size_t length = 0;
    while (list && list[length]) length++;
    return length;
}

/* The value that `variables` has for the name that `entry` begins with. */
static const char *value_in(char *const *variables, const char *entry) {
    size_t length = strcspn(entry, "=");
    for (; variables && *variables; variables++)
        if (!strncmp(*variables, entry, length) && (*variables)[length] == '=') return *variables + length + 1;
    return NULL;
}

static bool is_listed(const char *list, const char *name, size_t length) {
    for (; (list = strchr(list, ':')); list++)
        if (length && !strncmp(list + 1, name, length) && list[length + 1] == ':') return true;
    return false;
}

/* The screen names its process in OUTPACE_SCREENED, and then becomes the manager. */
static bool needs_screening(const Start *start) {
    const char *slash = strrchr(start->path, '/');
    const char *name = slash ? slash + 1 : start->path;
    const char *screened = value_in(start->variables, "OUTPACE_SCREENED");
    if (!is_listed(managers, name, strlen(name)) || (screened && atol(screened) == syscall(SYS_getpid))) return false;
    return !slash || syscall(SYS_faccessat, AT_FDCWD, start->path, X_OK) == 0;
}

static int start_program(Start start, int (*run)(const Start *)) {
    if (!*root || !start.path) return run(&start);
    const char *others = value_in(start.variables, "LD_PRELOAD");
    char preload[sizeof "LD_PRELOAD=:" + strlen(library) + (others ? strlen(others) : 0)];
    char *variables[count(start.variables) + MOST_KEPT + 2];
    char *words[count(start.words) + 3];
    size_t used = 0;
    bool is_loaded = others && strstr(others, library);
    for (size_t index = 0; start.variables && start.variables[index]; index++)
        if (is_loaded || strncmp(start.variables[index], "LD_PRELOAD=", 11)) variables[used++] = start.variables[index];
    for (char **entry = kept; *entry; entry++)
        if (!value_in(start.variables, *entry)) variables[used++] = *entry;
    sprintf(preload, "LD_PRELOAD=%s:%s", library, others ? others : "");
    if (!is_loaded) variables[used++] = preload;
    variables[used] = NULL;
    start.variables = variables;

    Place place;
    if (count(start.words) && needs_screening(&start)) {
        words[0] = (char *)screen;
        words[1] = (char *)start.path;
        memcpy(words + 2, start.words + 1, count(start.words) * sizeof *words);
        start.path = screen;
        start.words = words;
    } else if (strchr(start.path, '/') && syscall(SYS_faccessat, AT_FDCWD, start.path, X_OK)) {
        start.path = to_read(AT_FDCWD, start.path, FOLLOW, &place); /* a program that the job made */
    }
    return run(&start);
}

#define EXEC(name)                                                                                     \
    HOOK(int, name, (Path path, char *const *words, char *const *variables));                          \
    static int run_##name(const Start *s) { return NEXT(name)(s->path, s->words, s->variables); }      \
    int hook_##name(Path path, char *const *words, char *const *variables) {                           \
        return start_program((Start){path, words, variables, NULL, NULL, NULL}, run_##name);           \
    }
#define SPAWN_PARAMETERS \
    (pid_t *child, Path path, const void *actions, const void *attributes, char *const *words, char *const *variables)
#define SPAWN(name)                                                                                    \
    HOOK(int, name, SPAWN_PARAMETERS);                                                                 \
    static int run_##name(const Start *s) {                                                            \
        return NEXT(name)(s->child, s->path, s->actions, s->attributes, s->words, s->variables);       \
    }                                                                                                  \
    int hook_##name SPAWN_PARAMETERS {                                                                 \
        return start_program((Start){path, words, variables, child, actions, attributes}, run_##name); \
    }
EXEC(execve)
EXEC(execvpe)
SPAWN(posix_spawn)
SPAWN(posix_spawnp)
PLAIN(execv, (Path path, char *const *words), hook_execve(path, words, environ))
PLAIN(execvp, (Path path, char *const *words), hook_execvpe(path, words, environ))

/* Python reads PYTHONPATH after this has run, so the probe loads whoever set that variable last. */
static void keep_probe_on_path(const char *folder) {
    const char *others = value_in(environ, "PYTHONPATH");
    size_t length = strlen(folder);
    char *path;
    if (!dlsym(RTLD_DEFAULT, "Py_Initialize")) return;
    if (!others || !*others) setenv("PYTHONPATH", folder, 1);
    else if (!strncmp(others, folder, length) && (others[length] == ':' || !others[length])) return;
    else if (asprintf(&path, "%s:%s", folder, others) > 0) setenv("PYTHONPATH", path, 1);
}
