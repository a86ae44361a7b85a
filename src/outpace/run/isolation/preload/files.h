/* The C library's functions that take a path, or list a folder. */

#define LINKS(flags) ((flags) & AT_SYMLINK_NOFOLLOW ? SEE_LINK : FOLLOW)
#define READ(folder, follow) to_read(folder, path, follow, &place)
#define CHANGE(folder, follow) to_change(folder, path, follow, &place)
#define WITH_PLACE(type, name, parameters, ...) \
    HOOK(type, name, parameters) {              \
        Place place;                            \
        return NEXT(name)(__VA_ARGS__);         \
    }
#define AND_64(type, name, ...) WITH_PLACE(type, name, __VA_ARGS__) WITH_PLACE(type, name##64, __VA_ARGS__)
#define PLAIN(name, parameters, call) HOOK(int, name, parameters) { return call; }

/* Allocators open files while they start, when looking up the next function could deadlock. */
static int open_at(int folder, const char *path, int flags, mode_t mode) {
    Place place;
    return syscall(SYS_openat, folder, to_open(folder, path, flags, &place), flags, mode);
}

static int flags_of(const char *mode) {
    int flags = *mode == 'r' ? 0 : O_CREAT | (*mode == 'w' ? O_TRUNC : 0) | (strchr(mode, 'x') ? O_EXCL : 0);
    return flags | (*mode != 'r' || strchr(mode, '+') ? O_RDWR : O_RDONLY);
}

#define OPENERS(bits)                                                                                         \
    PLAIN(open##bits, (Path path, int flags, mode_t mode), open_at(AT_FDCWD, path, flags, mode))              \
    PLAIN(openat##bits, (int at, Path path, int flags, mode_t mode), open_at(at, path, flags, mode))          \
    PLAIN(__open##bits##_2, (Path path, int flags), open_at(AT_FDCWD, path, flags, 0))                        \
    PLAIN(__openat##bits##_2, (int at, Path path, int flags), open_at(at, path, flags, 0))                    \
    PLAIN(creat##bits, (Path path, mode_t mode), open_at(AT_FDCWD, path, O_CREAT | O_WRONLY | O_TRUNC, mode))
OPENERS()
OPENERS(64)
AND_64(FILE *, fopen, (Path path, Path mode), to_open(AT_FDCWD, path, flags_of(mode), &place), mode)
AND_64(FILE *, freopen, (Path path, Path mode, FILE *file), to_open(AT_FDCWD, path, flags_of(mode), &place), mode, file)

AND_64(int, stat, (Path path, void *out), READ(AT_FDCWD, FOLLOW), out)
AND_64(int, lstat, (Path path, void *out), READ(AT_FDCWD, SEE_LINK), out)
AND_64(int, fstatat, (int at, Path path, void *out, int flags), at, READ(at, LINKS(flags)), out, flags)
AND_64(int, __xstat, (int v, Path path, void *out), v, READ(AT_FDCWD, FOLLOW), out)
AND_64(int, __lxstat, (int v, Path path, void *out), v, READ(AT_FDCWD, SEE_LINK), out)
AND_64(int, __fxstatat, (int v, int at, Path path, void *out, int flags), v, at, READ(at, LINKS(flags)), out, flags)
AND_64(int, statfs, (Path path, void *out), READ(AT_FDCWD, FOLLOW), out)
AND_64(int, statvfs, (Path path, void *out), READ(AT_FDCWD, FOLLOW), out)
WITH_PLACE(int, chdir, (Path path), READ(AT_FDCWD, FOLLOW))
WITH_PLACE(long, pathconf, (Path path, int name), READ(AT_FDCWD, FOLLOW), name)
WITH_PLACE(ssize_t, listxattr, (Path path, char *out, size_t size), READ(AT_FDCWD, FOLLOW), out, size)
WITH_PLACE(ssize_t, llistxattr, (Path path, char *out, size_t size), READ(AT_FDCWD, SEE_LINK), out, size)
WITH_PLACE(ssize_t, getxattr, (Path path, Path key, void *out, size_t size), READ(AT_FDCWD, FOLLOW), key, out, size)
WITH_PLACE(ssize_t, lgetxattr, (Path path, Path key, void *out, size_t size), READ(AT_FDCWD, SEE_LINK), key, out, size)

HOOK(int, statx, (int at, Path path, int flags, unsigned mask, void *out)) {
    Place place;
    return syscall(SYS_statx, at, READ(at, LINKS(flags)), flags, mask, out);
}

HOOK(ssize_t, readlinkat, (int at, Path path, char *out, size_t size)) {
    Place place;
    return syscall(SYS_readlinkat, at, READ(at, SEE_LINK), out, size);
}

HOOK(ssize_t, readlink, (Path path, char *out, size_t size)) { return hook_readlinkat(AT_FDCWD, path, out, size); }

/* What the sandbox makes read-only can still be written, in the scratch tree. */
HOOK(int, faccessat, (int at, Path path, int mode, int flags)) {
    Place place;
    return NEXT(faccessat)(at, READ(at, LINKS(flags)), mode, flags) && errno != EROFS ? -1 : 0;
}
PLAIN(access, (Path path, int mode), hook_faccessat(AT_FDCWD, path, mode, 0))
PLAIN(eaccess, (Path path, int mode), hook_faccessat(AT_FDCWD, path, mode, AT_EACCESS))
PLAIN(euidaccess, (Path path, int mode), hook_faccessat(AT_FDCWD, path, mode, AT_EACCESS))

HOOK(char *, realpath, (Path path, char *out)) {
    Place place;
    char found[PATH_MAX];
    if (!NEXT(realpath)(READ(AT_FDCWD, FOLLOW), found)) return NULL;
    const char *seen = found + (is_within(found, root, strlen(root)) ? strlen(root) : 0);
    return out ? strcpy(out, seen) : strdup(seen);
}

HOOK(char *, __realpath_chk, (Path path, char *out)) { return hook_realpath(path, out); }

AND_64(int, truncate, (Path path, off_t size), CHANGE(AT_FDCWD, FOLLOW), size)
WITH_PLACE(int, chmod, (Path path, mode_t mode), CHANGE(AT_FDCWD, FOLLOW), mode)
WITH_PLACE(int, fchmodat, (int at, Path path, mode_t mode, int flags), at, CHANGE(at, LINKS(flags)), mode, flags)
WITH_PLACE(int, chown, (Path path, uid_t user, gid_t group), CHANGE(AT_FDCWD, FOLLOW), user, group)
WITH_PLACE(int, lchown, (Path path, uid_t user, gid_t group), CHANGE(AT_FDCWD, SEE_LINK), user, group)
WITH_PLACE(int, fchownat, (int at, Path path, uid_t u, gid_t g, int flags), at, CHANGE(at, LINKS(flags)), u, g, flags)
WITH_PLACE(int, utime, (Path path, void *times), CHANGE(AT_FDCWD, FOLLOW), times)
WITH_PLACE(int, utimes, (Path path, void *times), CHANGE(AT_FDCWD, FOLLOW), times)
WITH_PLACE(int, utimensat, (int at, Path path, void *times, int flags), at, CHANGE(at, LINKS(flags)), times, flags)
WITH_PLACE(int, setxattr, (Path path, Path k, void *v, size_t n, int how), CHANGE(AT_FDCWD, FOLLOW), k, v, n, how)
WITH_PLACE(int, lsetxattr, (Path path, Path k, void *v, size_t n, int how), CHANGE(AT_FDCWD, SEE_LINK), k, v, n, how)

WITH_PLACE(int, mkfifo, (Path path, mode_t mode), to_create(AT_FDCWD, path, &place), mode)
WITH_PLACE(int, symlink, (Path target, Path path), target, to_create(AT_FDCWD, path, &place))
WITH_PLACE(int, symlinkat, (Path target, int at, Path path), target, at, to_create(at, path, &place))

/* A hard link to an original would let the job write through it, so the link is to its shadow. */
HOOK(int, linkat, (int old_at, Path old, int at, Path path, int flags)) {
    Place from, to;
    const char *source = to_change(old_at, old, flags & AT_SYMLINK_FOLLOW ? FOLLOW : SEE_LINK, &from);
    return syscall(SYS_linkat, old_at, source, at, to_create(at, path, &to), flags);
}
PLAIN(link, (Path old, Path path), hook_linkat(AT_FDCWD, old, AT_FDCWD, path, 0))
PLAIN(mkdir, (Path path, mode_t mode), make_folder(AT_FDCWD, path, mode))
PLAIN(mkdirat, (int at, Path path, mode_t mode), make_folder(at, path, mode))
PLAIN(unlink, (Path path), remove_file(AT_FDCWD, path, 0))
PLAIN(unlinkat, (int at, Path path, int flags), remove_file(at, path, flags))
PLAIN(rmdir, (Path path), remove_file(AT_FDCWD, path, AT_REMOVEDIR))
PLAIN(remove, (Path path), !hook_unlink(path) ? 0 : errno == EISDIR ? hook_rmdir(path) : -1)
PLAIN(rename, (Path old, Path new), rename_file(AT_FDCWD, old, AT_FDCWD, new, 0))
PLAIN(renameat, (int from, Path old, int to, Path new), rename_file(from, old, to, new, 0))
PLAIN(renameat2, (int from, Path old, int to, Path new, unsigned flags), rename_file(from, old, to, new, flags))

/* The C library fills in the end of the template, which the caller must get back. */
#define TEMPORARY(type, name, parameters, result, ...)                             \
    HOOK(type, name, parameters) {                                                 \
        Place place;                                                               \
        char *made = (char *)to_create(AT_FDCWD, path, &place);                    \
        type value = NEXT(name)(made, ##__VA_ARGS__);                              \
        if (made != path) strcpy(strrchr(path, '/') ? strrchr(path, '/') + 1 : path, strrchr(made, '/') + 1); \
        return result;                                                             \
    }
#define TEMPORARY_FILES(bits)                                                                \
    TEMPORARY(int, mkstemp##bits, (char *path), value)                                       \
    TEMPORARY(int, mkostemp##bits, (char *path, int flags), value, flags)                    \
    TEMPORARY(int, mkstemps##bits, (char *path, int suffix), value, suffix)                  \
    TEMPORARY(int, mkostemps##bits, (char *path, int suffix, int flags), value, suffix, flags)
TEMPORARY_FILES()
TEMPORARY_FILES(64)
TEMPORARY(char *, mkdtemp, (char *path), value ? path : NULL)

/* For each open folder that is in both trees, by its descriptor: the listing of its shadow. */
#define MOST_DESCRIPTORS 65536
static DIR *shadows[MOST_DESCRIPTORS];

static DIR *shadow_of(DIR *listing) {
    return listing && dirfd(listing) < MOST_DESCRIPTORS ? shadows[dirfd(listing)] : NULL;
}

HOOK(DIR *, fdopendir, (int handle)) {
    Place place;
    int error = errno;
    DIR *listing = NEXT(fdopendir)(handle);
    if (!listing || handle >= MOST_DESCRIPTORS) return listing;
    bool is_original = is_anything_diverted() && find(handle, ".", FOLLOW, &place) == ORIGINAL;
    int shadow = is_original ? open_file(place.shadow, O_RDONLY | O_DIRECTORY, 0) : -1;
    shadows[handle] = shadow < 0 ? NULL : NEXT(fdopendir)(shadow);
    errno = error;
    return listing;
}

HOOK(DIR *, opendir, (Path path)) {
    int handle = open_at(AT_FDCWD, path, O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0);
    return handle < 0 ? NULL : hook_fdopendir(handle);
}

HOOK(struct dirent64 *, readdir64, (DIR *listing)) {
    DIR *shadow = shadow_of(listing);
    if (!shadow) return NEXT(readdir64)(listing);
    int error = errno;
    struct dirent64 *entry;
    while ((entry = NEXT(readdir64)(listing)) && exists(dirfd(shadow), entry->d_name)) continue;
    if (!entry)
        while ((entry = NEXT(readdir64)(shadow)) && is_marked_removed(dirfd(shadow), entry->d_name)) continue;
    errno = error;
    return entry;
}

HOOK(struct dirent64 *, readdir, (DIR *listing)) { return hook_readdir64(listing); }

HOOK(void, rewinddir, (DIR *listing)) {
    if (shadow_of(listing)) NEXT(rewinddir)(shadow_of(listing));
    NEXT(rewinddir)(listing);
}

HOOK(int, closedir, (DIR *listing)) {
    if (shadow_of(listing)) {
        NEXT(closedir)(shadow_of(listing));
        shadows[dirfd(listing)] = NULL;
    }
    return NEXT(closedir)(listing);
}

/* For the probe, which diverts what passes the C library by. `out` holds 2 * PATH_MAX bytes. */
EXPORTED void outpace_path(Path path, int flags, char *out) {
    Place place;
    snprintf(out, sizeof place.shadow, "%s", to_open(AT_FDCWD, path, flags, &place));
}
