#include "python/binding/stores.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/string.h>

#include <string>

#include "python/binding/bindings.h"
#include "python/binding/options.h"

namespace wigwag::binding {
namespace {

template <class Kind>
struct HandleOf : StoreHandle {
  template <class... Args>
  explicit HandleOf(const Args&... args)
      : StoreHandle(withoutGil([&] { return std::make_shared<Kind>(args...); })) {}
};

}  // namespace

void bindStores(nb::module_& module) {
  using nb::arg;
  nb::class_<StoreHandle>(module, "Store", "A table through which ranks find each other.")
      .def(
          "set",
          [](const StoreHandle& self, const std::string& key, const nb::bytes& value) {
            const std::string bytes(value.c_str(), value.size());
            withoutGil([&] { self.store()->set(key, bytes); });
          },
          arg("key"), arg("value"))
      .def(
          "get",
          [](const StoreHandle& self, const std::string& key) -> nb::object {
            const auto value = withoutGil([&] { return self.store()->get(key); });
            if (!value) return nb::none();
            return nb::bytes(value->data(), value->size());
          },
          arg("key"));

  nb::class_<HandleOf<MemoryStore>, StoreHandle>(module, "MemoryStore",
                                                 "For ranks that are threads of one process.")
      .def(nb::init<>());

  nb::class_<HandleOf<PrefixStore>, StoreHandle>(module, "PrefixStore",
                                                 "Another store, with a prefix before every key.")
      .def(
          "__init__",
          [](HandleOf<PrefixStore>* self, const std::string& prefix, const StoreHandle& store) {
            new (self) HandleOf<PrefixStore>(prefix, store.store());
          },
          arg("prefix"), arg("store"));

  nb::class_<HandleOf<FileStore>, StoreHandle>(module, "FileStore",
                                               "A directory that all ranks see.")
      .def(
          "__init__",
          [](HandleOf<FileStore>* self, const std::filesystem::path& directory) {
            new (self) HandleOf<FileStore>(directory.string());
          },
          arg("directory"));

  nb::class_<HandleOf<TcpStore>, StoreHandle>(module, "TcpStore",
                                              "A table that one process serves to the others.")
      .def(
          "__init__",
          [](HandleOf<TcpStore>* self, const std::string& host, std::uint16_t port, bool isServer,
             nb::handle options) {
            const auto role = isServer ? TcpStore::Role::kServer : TcpStore::Role::kClient;
            new (self) HandleOf<TcpStore>(host, port, role, optionsOf(options));
          },
          arg("host"), arg("port"), nb::kw_only(), arg("is_server") = false,
          arg("options") = nb::none())
      .def_prop_ro("port", [](const HandleOf<TcpStore>& self) {
        return static_cast<const TcpStore&>(*self.store()).port();
      });

  nb::class_<HandleOf<RedisStore>, StoreHandle>(module, "RedisStore", "A Redis server.")
      .def(
          "__init__",
          [](HandleOf<RedisStore>* self, const std::string& host, std::uint16_t port,
             const std::string& password, nb::handle options) {
            new (self) HandleOf<RedisStore>(host, port, password, optionsOf(options));
          },
          arg("host"), arg("port"), arg("password") = "", nb::kw_only(),
          arg("options") = nb::none());
}

}  // namespace wigwag::binding
