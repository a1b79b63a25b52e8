// What `kvattn run` inserts on macOS. There a call is bound to a symbol of one named library, so
// exporting the same name takes over nothing, and dyld must be asked to interpose.
//
// This is apart from the plug-in because dyld ends any program that cannot load an inserted
// library, and every child of the host inherits it. So it is small enough to build for each of a
// Mac's architectures, and it loads the plug-in only when ggml first creates a backend.
#include <dlfcn.h>
#include <stdbool.h>
#include <stdio.h>

typedef void* CreateBackend(void* device, const char* options);

// Null in a program without ggml, and dyld then interposes nothing.
extern CreateBackend ggml_backend_dev_init __attribute__((weak_import));

static void* create_backend(void* device, const char* options) {
  // The plug-in asks dlsym for the host's function, and is given this one. Only a direct call from
  // this library reaches the host's.
  static __thread bool in_plugin;
  if (in_plugin) return ggml_backend_dev_init(device, options);

  void* plugin = dlopen("@loader_path/libggml-kvattn.so", RTLD_NOW | RTLD_LOCAL);
  CreateBackend* wrap = plugin ? (CreateBackend*)dlsym(plugin, "ggml_backend_dev_init") : NULL;
  if (wrap == NULL) {
    fprintf(stderr, "kvattn: %s\n", dlerror());
    return ggml_backend_dev_init(device, options);
  }
  in_plugin = true;
  void* backend = wrap(device, options);
  in_plugin = false;
  return backend;
}

__attribute__((used, section("__DATA,__interpose"))) static const struct {
  CreateBackend* replacement;
  CreateBackend* original;
} kInterposing = {create_backend, ggml_backend_dev_init};
