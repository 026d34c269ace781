// A host that loads and unloads the library, as it would a plugin. argv[1] is what to load.
#include <cic.h>
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

#define CALL(name, ...) (__extension__(__typeof__(name) *) find(library, #name))(__VA_ARGS__)

static void *find(void *library, const char *name) {
  void *function = library ? dlsym(library, name) : NULL;
  if (!function) exit(2);
  return function;
}

int main(int argc, char **argv) {
  cic_buffer *buffer = NULL;
  for (int round = 0; argc == 2 && round < 4; round++) {
    void *library = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
    if (round == 0) {
      // Leaves a thread-exit destructor behind, with nothing initialised.
      CALL(cic_stats, NULL);
      dlclose(library);
      if (!dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD)) return 3;
    } else {
      cic_mapping mapping;
      cic_counts counts;
      if (!buffer && CALL(cic_buffer_new, CIC_KIND_ANY, 0, 4096, &buffer)) return 4;
      const cic_key *key = CALL(cic_registration_key, CALL(cic_buffer_registration, buffer));
      if (CALL(cic_map, key, 0, &mapping) || CALL(cic_stats, &counts)) return 5;
      CALL(cic_unmap, &mapping);
      printf("%d miss, %d hits\n", (int)counts.misses, (int)counts.hits);
    }
    if (dlclose(library)) return 6;
  }
  return 0;
}
