/* See symbol_slots.h. */

#define _GNU_SOURCE
#include "symbol_slots.h"

#include <dlfcn.h>
#include <link.h>
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#define IS_SLOT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#elif defined(__aarch64__)
#define IS_SLOT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#else
#define IS_SLOT(type) false
#endif

typedef struct {
    const char *name, *path;
    uintptr_t base, end;
    uintptr_t read_only_start, read_only_end; /* the pages that are protected after linking */
    const ElfW(Dyn) *dynamic;
} Library;

static uintptr_t page_of(uintptr_t address) { return address & -(uintptr_t)sysconf(_SC_PAGESIZE); }

static int match_library(struct dl_phdr_info *info, size_t size, void *data) {
    Library *library = data;
    const char *slash = strrchr(info->dlpi_name, '/');
    if (strcmp(slash ? slash + 1 : info->dlpi_name, library->name)) return 0;
    library->path = info->dlpi_name;
    library->base = info->dlpi_addr;
    for (const ElfW(Phdr) *part = info->dlpi_phdr; part < info->dlpi_phdr + info->dlpi_phnum; part++) {
        uintptr_t start = library->base + part->p_vaddr, end = start + part->p_memsz;
        if (part->p_type == PT_LOAD && end > library->end) library->end = end;
        if (part->p_type == PT_DYNAMIC) library->dynamic = (const ElfW(Dyn) *)start;
        if (part->p_type == PT_GNU_RELRO) {
            library->read_only_start = page_of(start);
            library->read_only_end = page_of(end);
        }
    }
    return 1;
}

static uintptr_t dynamic_value(const Library *library, ElfW(Sxword) tag) {
    const ElfW(Dyn) *entry = library->dynamic;
    while (entry->d_tag != DT_NULL && entry->d_tag != tag) entry++;
    return entry->d_tag == tag ? entry->d_un.d_val : 0;
}

/* glibc adds the base to these entries as it loads a library, and musl does not. */
static const void *dynamic_table(const Library *library, ElfW(Sxword) tag) {
    uintptr_t value = dynamic_value(library, tag);
    return (const void *)(value && value < library->base ? library->base + value : value);
}

static void find_slots(Diversion *diversion, const Library *library, const ElfW(Rela) *table,
                       size_t first, size_t table_size) {
    const ElfW(Sym) *symbols = dynamic_table(library, DT_SYMTAB);
    const char *names = dynamic_table(library, DT_STRTAB);
    for (size_t i = first; table && symbols && names && i < table_size / sizeof *table; i++) {
        if (!IS_SLOT(ELF64_R_TYPE(table[i].r_info)) || diversion->slot_count == MOST_SLOTS ||
            strcmp(names + symbols[ELF64_R_SYM(table[i].r_info)].st_name, diversion->symbol)) {
            continue;
        }
        uintptr_t address = library->base + table[i].r_offset;
        diversion->slots[diversion->slot_count++] = (typeof(*diversion->slots)){
            (void **)address, *(void **)address,
            library->read_only_start <= address && address < library->read_only_end};
    }
}

/* A slot that points into its own library may not be linked yet. Calling through it would link it,
 * and so undo the diversion. Any other may hold another tool's hook, which must go on working. */
static void *function_behind(const Diversion *diversion, const Library *library) {
    void *function = diversion->slots[0].before;
    if ((uintptr_t)function < library->base || (uintptr_t)function >= library->end) return function;
    if (!diversion->has_versions && (function = dlsym(RTLD_DEFAULT, diversion->symbol))) return function;
    void *handle = dlopen(library->path, RTLD_LAZY | RTLD_NOLOAD);
    if (!handle) return NULL;
    function = dlsym(handle, diversion->symbol);
    dlclose(handle);
    return function;
}

static bool write_slot(void **address, bool is_read_only, void *function) {
    void *page = (void *)page_of((uintptr_t)address);
    if (is_read_only && mprotect(page, 1, PROT_READ | PROT_WRITE) < 0) return false;
    __atomic_store_n(address, function, __ATOMIC_RELEASE);
    if (is_read_only) mprotect(page, 1, PROT_READ);
    return true;
}

bool divert(Diversion *diversion, const char *name) {
    if (diversion->slot_count) return true;
    Library library = {.name = name};
    if (!dl_iterate_phdr(match_library, &library) || !library.dynamic) return false;
    find_slots(diversion, &library, dynamic_table(&library, DT_JMPREL), 0,
               dynamic_value(&library, DT_PLTRELSZ));
    find_slots(diversion, &library, dynamic_table(&library, DT_RELA),
               dynamic_value(&library, DT_RELACOUNT), dynamic_value(&library, DT_RELASZ));
    void *original = diversion->slot_count ? function_behind(diversion, &library) : NULL;
    if (original && original != diversion->replacement) diversion->original = original;
    bool is_written = original != NULL;
    for (int i = 0; i < diversion->slot_count && is_written; i++) {
        is_written = write_slot(diversion->slots[i].address, diversion->slots[i].is_read_only,
                                diversion->replacement);
    }
    if (!is_written) undivert(diversion);
    return is_written;
}

void undivert(Diversion *diversion) {
    while (diversion->slot_count) {
        typeof(*diversion->slots) slot = diversion->slots[--diversion->slot_count];
        /* If another tool has taken the slot since, it is that tool's to put back. */
        if (*slot.address == diversion->replacement) write_slot(slot.address, slot.is_read_only, slot.before);
    }
}
