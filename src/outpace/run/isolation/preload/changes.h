/* Creates, changes, removes and renames files in the scratch tree, and leaves the originals alone. */

static int open_file(const char *path, int flags, mode_t mode) {
    return syscall(SYS_openat, AT_FDCWD, path, flags | O_CLOEXEC, mode);
}

static int fail(int error) {
    errno = error;
    return -1;
}

static bool is_dot(const char *name) { return !strcmp(name, ".") || !strcmp(name, ".."); }

/* Calls `visit` with `place` moved to each entry of `folder`, until that returns false. */
static bool for_entries(const char *folder, Place *place, bool (*visit)(Place *)) {
    char entries[2048] __attribute__((aligned(8)));
    int handle = open_file(folder, O_RDONLY | O_DIRECTORY, 0);
    size_t end = strlen(place->real);
    bool going = true;
    for (long size; going && (size = syscall(SYS_getdents64, handle, entries, sizeof entries)) > 0;)
        for (long at = 0; going && at < size; at += ((struct dirent64 *)(entries + at))->d_reclen) {
            const char *name = ((struct dirent64 *)(entries + at))->d_name;
            if (is_dot(name)) continue;
            going = snprintf(place->real + end, PATH_MAX - end, "/%s", name) < (int)(PATH_MAX - end) && visit(place);
            place->real[end] = '\0';
        }
    if (handle >= 0) close(handle);
    return going;
}

static bool is_marked_removed(int folder, const char *path) {
    char target[PATH_MAX];
    return read_link(folder, path, target) && !strcmp(target, REMOVED);
}

static void make_parents(Place *place) {
    for (char *slash = place->real; slash; slash = strchr(slash + 1, '/')) {
        *slash = '\0';
        syscall(SYS_mkdirat, AT_FDCWD, place->shadow, 0777);
        *slash = '/';
    }
}

/* Copies a file or a link. Other ranks see the whole copy or none. */
static bool copy_file(const char *source, const char *target, bool replace) {
    char text[PATH_MAX + 32];
    struct stat status;
    if (read_link(AT_FDCWD, source, text) && *text) {
        if (replace) syscall(SYS_unlinkat, AT_FDCWD, target, 0);
        return !syscall(SYS_symlinkat, text, AT_FDCWD, target);
    }
    if (syscall(SYS_newfstatat, AT_FDCWD, source, &status, 0) || !S_ISREG(status.st_mode)) return false;
    snprintf(text, sizeof text, "%s.%ld~", target, syscall(SYS_gettid));
    int reader = open_file(source, O_RDONLY, 0);
    int writer = reader < 0 ? -1 : open_file(text, O_WRONLY | O_CREAT | O_TRUNC, status.st_mode & 07777);
    long sent = -1;
    while (writer >= 0 && (sent = syscall(SYS_sendfile, writer, reader, NULL, 1 << 30)) > 0) continue;
    if (!sent) {
        futimens(writer, (struct timespec[]){status.st_atim, status.st_mtim});
        if (replace) sent = syscall(SYS_renameat2, AT_FDCWD, text, AT_FDCWD, target, 0);
        else if (syscall(SYS_linkat, AT_FDCWD, text, AT_FDCWD, target, 0) && errno != EEXIST) sent = -1;
    }
    syscall(SYS_unlinkat, AT_FDCWD, text, 0);
    if (writer >= 0) close(writer);
    if (reader >= 0) close(reader);
    return !sent;
}

/* Whether the user could not change it outside a trial either. */
static bool is_forbidden(const char *path) {
    return syscall(SYS_faccessat, AT_FDCWD, path, W_OK) && errno == EACCES;
}

/* SQLite asks to write even where it only reads. Refused, it reads the original, and nothing is copied. */
static bool is_large_database(const char *path) {
    char start[16] = "";
    int reader = S_ISREG(mode_of(path)) ? open_file(path, O_RDONLY, 0) : -1;
    if (reader < 0) return false;
    bool is_large = lseek(reader, 0, SEEK_END) > 1 << 30 && pread(reader, start, sizeof start - 1, 0) > 0;
    close(reader);
    return is_large && !strcmp(start, "SQLite format 3");
}

/* The path at which to make a new file. If there is one already, the kernel will say so. */
static const char *new_file(const char *path, Place *place) {
    if (place->state != MISSING && place->state != WAS_REMOVED) return current(path, place);
    make_parents(place);
    if (is_marked_removed(AT_FDCWD, place->shadow)) syscall(SYS_unlinkat, AT_FDCWD, place->shadow, 0);
    return place->shadow;
}

/* The path at which to change a file that exists. Its contents are copied if they are to be kept. */
static const char *changed_file(const char *path, bool keep, Place *place) {
    if (place->state != ORIGINAL) return current(path, place);
    mode_t mode = mode_of(place->real);
    if (!S_ISDIR(mode) && !S_ISREG(mode) && !S_ISLNK(mode)) return current(path, place);
    make_parents(place);
    if (S_ISDIR(mode)) syscall(SYS_mkdirat, AT_FDCWD, place->shadow, (mode & 07777) | S_IRWXU);
    else if (keep) copy_file(place->real, place->shadow, false);
    else close(open_file(place->shadow, O_WRONLY | O_CREAT, mode & 07777));
    return place->shadow;
}

static const char *to_create(int folder, const char *path, Place *place) {
    find(folder, path, KEEP_LINK, place);
    return new_file(path, place);
}

static const char *to_change(int folder, const char *path, enum follow follow, Place *place) {
    find(folder, path, follow, place);
    return changed_file(path, true, place);
}

static const char *to_open(int folder, const char *path, int flags, Place *place) {
    bool writes = (flags & O_ACCMODE) != O_RDONLY || flags & O_TRUNC;
    enum follow follow = flags & O_NOFOLLOW ? SEE_LINK : FOLLOW;
    if (!writes && !(flags & O_CREAT)) return to_read(folder, path, follow, place);
    if (flags & O_CREAT && flags & O_EXCL) return to_create(folder, path, place);
    if (find(folder, path, follow, place) != ORIGINAL)
        return flags & O_CREAT ? new_file(path, place) : current(path, place);
    if (!writes || is_forbidden(place->real)) return current(path, place);
    if (!(flags & O_TRUNC) && is_large_database(place->real)) return REMOVED;
    return changed_file(path, !(flags & O_TRUNC), place);
}

static bool hide_entry(Place *place) {
    if (syscall(SYS_symlinkat, REMOVED, AT_FDCWD, place->shadow) && S_ISDIR(mode_of(place->shadow)))
        for_entries(place->real, place, hide_entry);
    return true;
}

/* A folder that takes the place of a removed one must not show what that held. */
static int make_folder(int folder, const char *path, mode_t mode) {
    Place place;
    const char *target = to_create(folder, path, &place);
    if (syscall(SYS_mkdirat, folder, target, mode)) return -1;
    if (place.state == WAS_REMOVED) for_entries(place.real, &place, hide_entry);
    return 0;
}

static bool is_entry_removed(Place *place) { return is_marked_removed(AT_FDCWD, place->shadow); }

static bool drop_entry(Place *place) { return !syscall(SYS_unlinkat, AT_FDCWD, place->shadow, 0); }

static int mark_removed(Place *place) {
    if (!exists(AT_FDCWD, place->real)) return 0;
    make_parents(place);
    return syscall(SYS_symlinkat, REMOVED, AT_FDCWD, place->shadow);
}

static int remove_file(int folder, const char *path, int flags) {
    Place place;
    char target[PATH_MAX], original[2 * PATH_MAX];
    enum state state = find(folder, path, KEEP_LINK, &place);
    if (state == WRITABLE && read_link(AT_FDCWD, place.real, target) && stands_for(place.real, target)) {
        snprintf(original, sizeof original, "%s%s", root, target);
        if (flags & AT_REMOVEDIR && remove_file(AT_FDCWD, original, flags)) return -1;
        flags = 0; /* the job took this link for the folder itself */
    }
    if (state < ORIGINAL) return syscall(SYS_unlinkat, folder, current(path, &place), flags);
    bool is_folder = S_ISDIR(mode_of(state == SHADOWED ? place.shadow : place.real));
    if (is_folder != !!(flags & AT_REMOVEDIR)) return fail(is_folder ? EISDIR : ENOTDIR);
    if (is_folder) {
        bool is_empty = for_entries(place.real, &place, is_entry_removed);
        if (!is_empty || !for_entries(place.shadow, &place, is_entry_removed)) return fail(ENOTEMPTY);
        for_entries(place.shadow, &place, drop_entry);
    }
    syscall(SYS_unlinkat, AT_FDCWD, place.shadow, flags);
    return mark_removed(&place);
}

/* Makes the shadow of a file or folder complete, so that it can move. */
static bool copy_entry(Place *place) {
    if (is_entry_removed(place)) return drop_entry(place);
    if (!S_ISDIR(mode_of(place->real)))
        return exists(AT_FDCWD, place->shadow) || copy_file(place->real, place->shadow, false);
    syscall(SYS_mkdirat, AT_FDCWD, place->shadow, 0777);
    return !S_ISDIR(mode_of(place->shadow)) || for_entries(place->real, place, copy_entry);
}

static int rename_file(int old_folder, const char *old, int new_folder, const char *new, unsigned flags) {
    Place from, to;
    find(old_folder, old, KEEP_LINK, &from);
    find(new_folder, new, KEEP_LINK, &to);
    const char *source = current(old, &from);
    if (from.state != UNREACHABLE && !exists(old_folder, source)) return fail(ENOENT);
    if (from.state >= ORIGINAL && !strcmp(from.real, to.real)) return 0;
    if (to.state >= ORIGINAL && flags) return fail(flags == RENAME_NOREPLACE ? EEXIST : EINVAL);
    if (to.state == UNREACHABLE && *root) return fail(ENOENT);
    bool is_folder = S_ISDIR(mode_of(from.state == SHADOWED ? from.shadow : from.real));
    if (to.state >= ORIGINAL && is_folder != S_ISDIR(mode_of(to.state == SHADOWED ? to.shadow : to.real)))
        return fail(is_folder ? ENOTDIR : EISDIR);
    if (to.state >= ORIGINAL && is_folder && remove_file(new_folder, new, AT_REMOVEDIR)) return -1;
    if (from.state >= ORIGINAL) {
        make_parents(&from);
        if (!copy_entry(&from)) return fail(EXDEV);
        source = from.shadow;
    }
    if (to.state >= ORIGINAL) to.state = MISSING;
    const char *target = new_file(new, &to);
    if (syscall(SYS_renameat2, old_folder, source, new_folder, target, flags)) {
        /* The workspace's mounts are not the user's, whose one disk would have allowed this. */
        if (errno != EXDEV || flags || !*root) return -1;
        if (!copy_file(from.state == WRITABLE ? from.real : source, to.state == WRITABLE ? to.real : target, true))
            return fail(EXDEV);
        syscall(SYS_unlinkat, old_folder, source, 0);
    }
    if (is_folder && target == to.shadow) for_entries(to.real, &to, hide_entry);
    return from.state >= ORIGINAL ? mark_removed(&from) : 0;
}
