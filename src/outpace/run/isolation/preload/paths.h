/* Finds the file that a path means in a trial.
 *
 * What a job writes outside its writable folders lies in a scratch tree, under the same absolute path.
 * That "shadow" hides the original, and a link to REMOVED stands for an original that the job removed.
 * Nothing here allocates or locks, since it also runs between vfork and exec.
 */

#define REMOVED "/proc/removed-in-an-outpace-trial/file" /* every call fails on it with ENOENT */

static const char *root = "";     /* of the scratch tree; empty until the library is set up */
static const char *writable = ""; /* folders, each followed by a newline */
static const char *project = "";
static const char *project_copy = ""; /* empty where the job runs in the project itself */

enum follow { KEEP_LINK, SEE_LINK, FOLLOW }; /* SEE_LINK follows only the links that a copy is made of */
enum state { UNREACHABLE, WRITABLE, MISSING, WAS_REMOVED, ORIGINAL, SHADOWED };

typedef struct {
    enum state state;
    bool differs; /* the kernel would not find this file by the path that was given */
    char *real;   /* the absolute path without links, which is the end of `shadow` */
    char shadow[2 * PATH_MAX];
} Place;

static bool is_within(const char *path, const char *folder, size_t length) {
    return strncmp(path, folder, length) == 0 && (path[length] == '/' || path[length] == '\0');
}

static bool is_writable(const char *path) {
    for (const char *folder = writable, *end; (end = strchr(folder, '\n')); folder = end + 1)
        if (is_within(path, folder, end - folder)) return true;
    return false;
}

/* Fills `target`, which stays empty unless the file is a link. Returns whether the file exists. */
static bool read_link(int folder, const char *path, char target[PATH_MAX]) {
    long length = syscall(SYS_readlinkat, folder, path, target, PATH_MAX - 1);
    target[length < 0 ? 0 : length] = '\0';
    return length >= 0 || errno == EINVAL;
}

static bool exists(int folder, const char *path) {
    char target[PATH_MAX];
    return read_link(folder, path, target);
}

static mode_t mode_of(const char *path) {
    struct stat status;
    return syscall(SYS_newfstatat, AT_FDCWD, path, &status, AT_SYMLINK_NOFOLLOW) ? 0 : status.st_mode;
}

static enum state look_at(Place *place, char target[PATH_MAX]) {
    if (is_writable(place->real)) {
        read_link(AT_FDCWD, place->real, target);
        return WRITABLE;
    }
    if (read_link(AT_FDCWD, place->shadow, target)) {
        /* A folder that is in both trees is opened as the original, and listed as both. */
        if (!*target && S_ISDIR(mode_of(place->shadow)) && S_ISDIR(mode_of(place->real))) return ORIGINAL;
        place->differs = true;
        return strcmp(target, REMOVED) ? SHADOWED : WAS_REMOVED;
    }
    return read_link(AT_FDCWD, *place->real ? place->real : "/", target) ? ORIGINAL : MISSING;
}

static bool start_in(int folder, Place *place) {
    char name[32];
    if (folder == AT_FDCWD) {
        if (syscall(SYS_getcwd, place->real, PATH_MAX) < 0) return false;
    } else {
        snprintf(name, sizeof name, "/proc/self/fd/%d", folder);
        read_link(AT_FDCWD, name, place->real);
    }
    if (*place->real != '/') return false;
    /* A folder that only the scratch tree has was opened there, and is known to the job by its other path. */
    char *outside = place->real + strlen(root);
    if (is_within(place->real, root, strlen(root)) && *outside && !S_ISDIR(mode_of(outside))) {
        memmove(place->real, outside, strlen(outside) + 1);
        place->differs = true;
    }
    if (!place->real[1]) *place->real = '\0';
    return true;
}

static void go_up(char *path) {
    char *slash = strrchr(path, '/');
    if (slash) *slash = '\0';
}

/* Whether this link of the copy stands for the original of the same name. */
static bool stands_for(const char *link, const char *target) {
    size_t length = strlen(project_copy);
    return length && is_within(link, project_copy, length) && !strcmp(link + length - strlen(project), target);
}

/* Walks the path as the kernel would, looking at each name in the scratch tree first. */
static enum state walk(int folder, const char *path, enum follow follow, Place *place) {
    char rest[2 * PATH_MAX], target[PATH_MAX];
    char *real = place->real;
    bool enters_copy = *project_copy;
    int links = 0;
    /* A program that walks a folder has seen its links in the listing, so they stay links. */
    bool hides_links = folder == AT_FDCWD || *path == '/';
    if (strlen(path) >= PATH_MAX || (*path != '/' && !start_in(folder, place))) return UNREACHABLE;
    enum state state = ORIGINAL;
    for (char *name = strcpy(rest, path); *(name += strspn(name, "/"));) {
        size_t length = strcspn(name, "/");
        char *after = name + length;
        if (state == MISSING || state == WAS_REMOVED || strlen(real) + length + 2 > PATH_MAX) return UNREACHABLE;
        if (length == 2 && !strncmp(name, "..", 2)) {
            go_up(real);
            enters_copy = *project_copy;
        } else if (length != 1 || *name != '.') {
            strncat(strcat(real, "/"), name, length);
        }
        name = after;
        if (!strcmp(real, "/proc")) { /* only the kernel can follow its links */
            strncat(real, after, PATH_MAX - 8);
            return WRITABLE;
        }
        if ((*after && !strcmp(real, root)) || (enters_copy && !strcmp(real, project))) {
            strcpy(real, strcmp(real, root) ? project_copy : "");
            place->differs = true;
            enters_copy = false;
        }
        state = look_at(place, target);
        if (!*target || state == WAS_REMOVED) continue;
        if (follow == KEEP_LINK && !after[strspn(after, "/")]) {
            place->differs |= stands_for(real, target); /* to the job, `name/` is no link */
            break;
        }
        if (!*after && follow == SEE_LINK && !(hides_links && stands_for(real, target))) break;
        if (++links > 40 || strlen(target) + strlen(after) >= sizeof rest) return UNREACHABLE;
        if (state == WRITABLE && is_within(real, project_copy, strlen(project_copy))) enters_copy = false;
        place->differs |= follow == SEE_LINK && !*after;
        memmove(rest + strlen(target), after, strlen(after) + 1);
        name = memcpy(rest, target, strlen(target));
        if (*target == '/') *real = '\0';
        else go_up(real);
    }
    if (!*real) strcpy(real, "/");
    return state;
}

static enum state find(int folder, const char *path, enum follow follow, Place *place) {
    int error = errno;
    place->real = stpcpy(place->shadow, root);
    *place->real = '\0';
    place->differs = false;
    place->state = *root && path && *path ? walk(folder, path, follow, place) : UNREACHABLE;
    errno = error;
    return place->state;
}

/* The path to give the kernel for the file as it is now. */
static const char *current(const char *path, const Place *place) {
    if (!place->differs) return path;
    if (place->state == UNREACHABLE || place->state == WAS_REMOVED) return REMOVED;
    return place->state == SHADOWED ? place->shadow : place->real;
}

static bool is_anything_diverted(void) {
    int error = errno;
    bool found = *root && syscall(SYS_faccessat, AT_FDCWD, root, F_OK) == 0;
    errno = error;
    return found;
}

static const char *to_read(int folder, const char *path, enum follow follow, Place *place) {
    if (!is_anything_diverted()) return path;
    find(folder, path, follow, place);
    return current(path, place);
}
