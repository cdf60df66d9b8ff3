#include "transport/connect/tls.h"

#include <fmt/core.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <filesystem>
#include <functional>
#include <new>
#include <optional>
#include <string_view>
#include <system_error>

#include "core/mutex.h"
#include "core/os/socket.h"
#include "core/os/system.h"
#include "transport/gather_cursor.h"

namespace wigwag::detail::connect {
namespace {

// Room for it is made beforehand, so that no exception has to pass through OpenSSL.
constexpr std::size_t kLongestKeyUpdate = 256;

// Empties this thread's queue of errors, whose first says the most.
std::string takeReason() {
  const unsigned long error = ERR_get_error();
  ERR_clear_error();
  if (ERR_GET_LIB(error) == ERR_LIB_SYS) {
    return std::generic_category().message(ERR_GET_REASON(error));
  }
  const char* reason = ERR_reason_error_string(error);
  return reason != nullptr ? reason : "no reason given";
}

template <class T>
T* allocated(T* object) {
  if (object == nullptr) throw std::bad_alloc();
  return object;
}

class TlsStream final : public SocketStream {
 public:
  TlsStream(os::FileDescriptor socket, SSL_CTX* context, Tls::Side side,
            std::uint64_t recordsPerKey, std::function<void()> onHandshakeFailure)
      : SocketStream(std::move(socket)),
        session_(allocated(SSL_new(context)), SSL_free),
        recordsPerKey_(recordsPerKey),
        onHandshakeFailure_(std::move(onHandshakeFailure)) {
    BIO* bio = allocated(BIO_new(socketMethod()));
    BIO_set_data(bio, this);
    SSL_set_bio(session_.get(), bio, bio);
    (side == Tls::Side::kCaller ? SSL_set_connect_state : SSL_set_accept_state)(session_.get());
  }

  // The socket may take part of a record. Its bytes then count as not taken, so that the caller
  // comes back with them, and are passed over once the rest has gone.
  std::size_t write(std::span<const transport::Bytes> buffers) override {
    transport::GatherCursor rest(buffers);
    const std::size_t offered = rest.size();
    while (rest.size() > 0) {
      if (written_ == 0) {
        if (records_ == recordsPerKey_) updateKey();
        if (recordBytes_ == 0) recordBytes_ = rest.copyFront(record_);
        ERR_clear_error();
        if (SSL_write_ex(session_.get(), record_.data(), recordBytes_, &written_) != 1) {
          throwUnlessBlocked(SSL_want_read(session_.get()) ? readError_ : writeError_);
          break;
        }
        recordBytes_ = 0;
        ++records_;
      }
      const std::size_t passed = std::min(written_, rest.size());
      rest.skip(passed);
      written_ -= passed;
    }
    return offered - rest.size();
  }

  std::size_t read(std::span<std::byte> target) override {
    std::size_t got = 0;
    ERR_clear_error();
    if (SSL_read_ex(session_.get(), target.data(), target.size(), &got) == 1) {
      hasReceived_ = true;
      return got;
    }
    throwUnlessBlocked(SSL_want_write(session_.get()) ? writeError_ : readError_);
    return 0;
  }

  bool hasUnread() const noexcept override { return SSL_pending(session_.get()) > 0; }

  bool wantsRoom(bool hasOutput) const noexcept override {
    return SSL_is_init_finished(session_.get()) != 0 ? hasOutput : SSL_want_write(session_.get());
  }

  std::string binding() const override {
    constexpr std::string_view kLabel = "EXPORTER-Channel-Binding";  // RFC 9266
    std::array<unsigned char, 32> value{};
    if (SSL_export_keying_material(session_.get(), value.data(), value.size(), kLabel.data(),
                                   kLabel.size(), nullptr, 0, 0) != 1) {
      throw Error("TLS: " + takeReason());
    }
    return {value.begin(), value.end()};
  }

 private:
  // OpenSSL reads nothing while a KeyUpdate waits for room, so two ends with full sockets would
  // wait for each other. Instead the message is kept here, and goes out in front of the next
  // record.
  void updateKey() {
    records_ = 0;
    keyUpdate_.reserve(kLongestKeyUpdate);
    ERR_clear_error();
    isUpdatingKey_ = true;
    if (SSL_key_update(session_.get(), SSL_KEY_UPDATE_NOT_REQUESTED) != 1 ||
        SSL_do_handshake(session_.get()) != 1) {
      if (failure_.empty()) failure_ = "TLS: cannot update the key: " + takeReason();
    }
    isUpdatingKey_ = false;
    if (!failure_.empty()) throw StreamEnded(EPROTO, failure_);
  }

  // As os::sendSome.
  std::optional<std::size_t> sendSome(const char* data, std::size_t size) {
    if (isUpdatingKey_) {
      keyUpdate_.append(data, size);
      return size;
    }
    if (!keyUpdate_.empty()) {
      const auto sent = os::sendSome(socket(), keyUpdate_.data(), keyUpdate_.size());
      if (!sent) return sent;
      if (!keyUpdate_.erase(0, *sent).empty()) return 0;
    }
    return os::sendSome(socket(), data, size);
  }

  // OpenSSL's own socket method raises SIGPIPE. This one also passes off the socket's errors as
  // "try again", since after a fatal one OpenSSL might not hand out what had arrived before it.
  static const BIO_METHOD* socketMethod() {
    static const BIO_METHOD* const method = [] {
      BIO_METHOD* made = allocated(BIO_meth_new(BIO_TYPE_SOURCE_SINK, "wigwag socket"));
      BIO_meth_set_write(made, [](BIO* bio, const char* data, int size) {
        auto& self = *static_cast<TlsStream*>(BIO_get_data(bio));
        const auto sent = self.sendSome(data, static_cast<std::size_t>(size));
        return outcome(bio, sent, BIO_FLAGS_WRITE, self.writeError_);
      });
      BIO_meth_set_read(made, [](BIO* bio, char* data, int size) {
        auto& self = *static_cast<TlsStream*>(BIO_get_data(bio));
        const auto got = os::receiveSome(self.socket(), data, static_cast<std::size_t>(size));
        return outcome(bio, got, BIO_FLAGS_READ, self.readError_);
      });
      BIO_meth_set_ctrl(made, [](BIO* /*bio*/, int command, long /*number*/, void* /*pointer*/) {
        return command == BIO_CTRL_FLUSH ? 1L : 0L;
      });
      return made;
    }();
    return method;
  }

  static int outcome(BIO* bio, std::optional<std::size_t> moved, int direction,
                     std::optional<int>& error) {
    if (!moved && !error) error = errno;
    BIO_clear_retry_flags(bio);
    if (moved && *moved > 0) return static_cast<int>(*moved);
    BIO_set_flags(bio, direction | BIO_FLAGS_SHOULD_RETRY);
    return -1;
  }

  void throwUnlessBlocked(std::optional<int> socketError) {
    const int error = SSL_get_error(session_.get(), 0);
    if (failure_.empty() && error != SSL_ERROR_WANT_READ && error != SSL_ERROR_WANT_WRITE) {
      const long verification = SSL_get_verify_result(session_.get());
      failure_ = "TLS: " + takeReason();
      if (verification != X509_V_OK)
        failure_ += fmt::format(": {}", X509_verify_cert_error_string(verification));
      // A caller hears only after its own part of the handshake that its certificate was refused.
      if (!hasReceived_) onHandshakeFailure_();
    }
    if (!failure_.empty()) throw StreamEnded(EPROTO, failure_);
    if (socketError) throw StreamEnded(*socketError);
  }

  std::unique_ptr<SSL, void (*)(SSL*)> session_;
  const std::uint64_t recordsPerKey_;
  const std::function<void()> onHandshakeFailure_;
  bool hasReceived_ = false;
  std::uint64_t records_ = 0;  // sent with the present key
  bool isUpdatingKey_ = false;
  std::string keyUpdate_;  // what the socket has not taken of it
  std::array<std::byte, SSL3_RT_MAX_PLAIN_LENGTH> record_{};
  std::size_t recordBytes_ = 0;  // while it is on its way into the socket
  std::size_t written_ = 0;      // bytes in the socket that have not been reported as taken
  std::optional<int> readError_;
  std::optional<int> writeError_;
  std::string failure_;
};

void checkRead(int result, std::string_view wanted, const std::string& path) {
  if (result == 1) return;
  throw SetupError(fmt::format("TLS: cannot read {} from '{}': {}", wanted, path, takeReason()));
}

std::string absolutePath(const std::string& path) {
  std::error_code error;
  const std::filesystem::path absolute = std::filesystem::absolute(path, error);
  return error ? path : absolute.string();
}

}  // namespace

class Tls::Credentials : public std::enable_shared_from_this<Credentials> {
 public:
  using Context = std::shared_ptr<SSL_CTX>;

  explicit Credentials(const Options& options)
      : chainPath_(absolutePath(options.tlsCertificate)),
        keyPath_(options.tlsKey.empty() ? chainPath_ : absolutePath(options.tlsKey)),
        authorityPath_(absolutePath(options.tlsAuthority)),
        context_(readFiles()) {}

  Context context() const {
    const MutexLock lock(mutex_);
    return context_;
  }

  // If that fails, as it does for files that are half written, the next handshake asks again.
  void readAgainInBackground() try {
    if (isReading_.exchange(true)) return;
    os::startThread("wigwag-tls", [self = shared_from_this()] {
      try {
        Context renewed = self->readFiles();
        const MutexLock lock(self->mutex_);
        self->context_.swap(renewed);
      } catch (const std::exception&) {
      }
      self->isReading_ = false;
    }).detach();
  } catch (const ResourceError&) {
    isReading_ = false;
  }

 private:
  // Throws SetupError.
  Context readFiles() const;

  // Absolute, since the process may change its folder.
  const std::string chainPath_;
  const std::string keyPath_;
  const std::string authorityPath_;
  std::atomic<bool> isReading_ = false;
  mutable Mutex mutex_;  // taken after any other
  Context context_ WIGWAG_GUARDED_BY(mutex_);
};

Tls::Tls(const Options& options) : credentials_(std::make_shared<Credentials>(options)) {}

Tls::Credentials::Context Tls::Credentials::readFiles() const {
  Context owner(allocated(SSL_CTX_new(TLS_method())), SSL_CTX_free);
  SSL_CTX* context = owner.get();
  SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
  SSL_CTX_set_verify(context, SSL_VERIFY_PEER | SSL_VERIFY_FAIL_IF_NO_PEER_CERT, nullptr);
  SSL_CTX_set_num_tickets(context, 0);
  // Or a key with a passphrase would have OpenSSL ask for it on the terminal.
  SSL_CTX_set_default_passwd_cb(context, [](char*, int, int, void*) { return -1; });

  ERR_clear_error();
  checkRead(SSL_CTX_use_certificate_chain_file(context, chainPath_.c_str()),
            "a certificate (WIGWAG_TLS_CERTIFICATE)", chainPath_);
  const char* whichKey = "the certificate's private key, with no passphrase (WIGWAG_TLS_KEY)";
  checkRead(SSL_CTX_use_PrivateKey_file(context, keyPath_.c_str(), SSL_FILETYPE_PEM), whichKey,
            keyPath_);
  checkRead(SSL_CTX_check_private_key(context), whichKey, keyPath_);
  checkRead(SSL_CTX_load_verify_locations(context, authorityPath_.c_str(), nullptr),
            "an authority's certificate (WIGWAG_TLS_AUTHORITY)", authorityPath_);
  return owner;
}

std::unique_ptr<SocketStream> Tls::secure(os::FileDescriptor socket, Side side,
                                          std::uint64_t recordsPerKey) const {
  return std::make_unique<TlsStream>(
      std::move(socket), credentials_->context().get(), side, recordsPerKey,
      std::bind_front(&Credentials::readAgainInBackground, credentials_));
}

std::unique_ptr<Tls> Tls::load(const Options& options) {
  if (options.tlsCertificate.empty() && options.tlsKey.empty() && options.tlsAuthority.empty())
    return nullptr;
  if (options.tlsCertificate.empty() || options.tlsAuthority.empty()) {
    throw SetupError("TLS needs both WIGWAG_TLS_CERTIFICATE and WIGWAG_TLS_AUTHORITY");
  }
  // Ranks still say goodbye while the process exits, which OpenSSL must not have cleaned up for.
  OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, nullptr);
  return std::unique_ptr<Tls>(new Tls(options));
}

}  // namespace wigwag::detail::connect
