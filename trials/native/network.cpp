#include "network.hpp"

#include <arpa/inet.h>
#include <sys/prctl.h>
#include <sys/un.h>

#include <algorithm>
#include <cstddef>

#include "wrap.hpp"

namespace rehearsal {
namespace {

constexpr size_t kPathOffset = offsetof(sockaddr_un, sun_path);
constexpr int kNameServerPort = 53;
// libc asks these for the names of hosts and users.
constexpr std::string_view kNameServices[] = {"/run/nscd", "/var/run/nscd", "/run/systemd/resolve", "/run/systemd/userdb",
                                              "/run/nslcd", "/run/avahi-daemon", "/var/lib/sss/pipes/nss"};

thread_local bool is_opening_http = false;

bool is_internet(const sockaddr* address) { return address->sa_family == AF_INET || address->sa_family == AF_INET6; }

// Both families have it at the same offset.
int port_of(const sockaddr* address) { return ntohs(reinterpret_cast<const sockaddr_in*>(address)->sin_port); }

// Only an address of this machine can be bound.
bool is_this_machine(const sockaddr* address, socklen_t size) {
  sockaddr_in6 any_port{};
  size = std::min<socklen_t>(size, sizeof any_port);
  std::memcpy(&any_port, address, size);
  any_port.sin6_port = 0;
  const long probe = kernel(SYS_socket, address->sa_family, SOCK_STREAM | SOCK_CLOEXEC);
  const bool is_bound = kernel(SYS_bind, probe, &any_port, size) == 0;
  kernel(SYS_close, probe);
  return is_bound;
}

// Its name in own-ports/. Empty for an address that the job cannot own there.
Path port_name(int socket, const sockaddr* address, socklen_t size) {
  Path name;
  if (is_internet(address) && is_this_machine(address, size)) {
    name.add(is_datagram(socket) ? "/udp-" : "/tcp-").add_number(port_of(address));
  } else if (address->sa_family == AF_UNIX && !file_of(address, size).size()) {
    name.add("/unix-").add_number(hash_of({reinterpret_cast<const char*>(address), size}));
  }
  return name;
}

bool may_reach_file(const Path& file) {
  const Node node(AT_FDCWD, file.c_str(), true);
  const auto is_it = [&](std::string_view service) { return is_inside(node.path(), service); };
  if (node.error || !node.exists() || std::any_of(std::begin(kNameServices), std::end(kNameServices), is_it)) return true;
  Path marker = in_layer("/own-ports", "/file-");  // for a job that writes its files directly
  return node.place == Place::kUpper || type_at(marker.add_number(hash_of(node.path())).c_str()) > 0;
}

}  // namespace

bool is_datagram(int socket) {
  int type = SOCK_STREAM;
  socklen_t size = sizeof type;
  kernel(SYS_getsockopt, socket, SOL_SOCKET, SO_TYPE, &type, &size);
  return type == SOCK_DGRAM || type == SOCK_RAW;
}

Path file_of(const sockaddr* address, socklen_t size) {
  if (!address || size <= kPathOffset || address->sa_family != AF_UNIX) return Path();
  const char* path = reinterpret_cast<const sockaddr_un*>(address)->sun_path;
  return Path({path, strnlen(path, size - kPathOffset)});
}

void note_own_port(int socket) {
  sockaddr_storage storage{};
  socklen_t size = sizeof storage;
  const auto* address = reinterpret_cast<const sockaddr*>(&storage);
  if (!guards_network() || kernel(SYS_getsockname, socket, &storage, &size)) return;
  Path name = port_name(socket, address, size);
  if (const Path file = file_of(address, size); file.size()) {
    name.add("/file-").add_number(hash_of(Node(AT_FDCWD, file.c_str(), true).path()));
  }
  const Descriptor marker(in_layer("/own-ports", name.view()).c_str(), O_WRONLY | O_CREAT, 0600);
}

bool may_reach(int socket, const sockaddr* address, socklen_t size) {
  if (!guards_network() || is_opening_http || !address || size < sizeof address->sa_family) return true;
  if (address->sa_family == AF_UNSPEC || address->sa_family == AF_NETLINK) return true;
  if (is_internet(address) && port_of(address) == kNameServerPort) return true;
  if (const Path file = file_of(address, size); file.size()) return may_reach_file(file);
  return type_at(in_layer("/own-ports", port_name(socket, address, size).view()).c_str()) == S_IFREG;
}

long refuse_connection(std::string_view port_name, std::string_view what) {
  char program[16] = "";
  kernel(SYS_prctl, PR_GET_NAME, program);
  add_to_list("/refused", Path(port_name, "\t").add(what).add(", by ").add(program).add("\n").view());
  return -ENONET;
}

long refuse_address(int socket, const sockaddr* address, socklen_t size) {
  Path what(is_datagram(socket) ? "a datagram to " : "a connection to ");
  if (is_internet(address)) {
    char host[INET6_ADDRSTRLEN];
    const bool is_six = address->sa_family == AF_INET6;
    const size_t offset = is_six ? offsetof(sockaddr_in6, sin6_addr) : offsetof(sockaddr_in, sin_addr);
    inet_ntop(address->sa_family, reinterpret_cast<const char*>(address) + offset, host, sizeof host);
    what.add(is_six ? "[" : "").add(host).add(is_six ? "]:" : ":").add_number(port_of(address));
  } else {
    const Path file = file_of(address, size);
    what.add(file.size() ? file.view() : "another program's socket");
  }
  return refuse_connection(port_name(socket, address, size).view(), what.view());
}

}  // namespace rehearsal

// Python's HTTP clients call this around their connections, since each of their requests is checked.
extern "C" __attribute__((visibility("default"))) void alloclab_rehearsal_opens_http(int opens) {
  rehearsal::is_opening_http = opens;
}
