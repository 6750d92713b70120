#include "records.h"

#include <endian.h>
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <stdexcept>

#include "binding.h"

namespace p2psync::records {
namespace {

using python::Buffer;
using python::checked;
using Clock = std::chrono::steady_clock;

// As docs/internals/protocol.md has them.
constexpr size_t kHeaderBytes = 8, kTagBytes = 16, kKeyBytes = 32, kNonceBytes = 32;

// libaegis's aegis256x2_encrypt.
using Encrypt = int (*)(char* sealed, size_t tag_size, const char* plain, size_t size, const char* associated,
                        size_t associated_size, const char* nonce, const char* key);

// And its aegis256x2_decrypt.
using Decrypt = int (*)(char* plain, const char* sealed, size_t sealed_size, size_t tag_size,
                        const char* associated, size_t associated_size, const char* nonce, const char* key);

std::array<uint32_t, 2> header_of(size_t plain_size) {
  const auto length = static_cast<uint32_t>(plain_size + kTagBytes);
  return {htobe32(length), htobe32(~length)};
}

std::array<char, kNonceBytes> nonce_of(uint64_t count) {
  std::array<char, kNonceBytes> nonce{};
  const uint64_t number = htobe64(count);
  std::memcpy(nonce.data() + kNonceBytes - sizeof number, &number, sizeof number);
  return nonce;
}

struct Sealer {
  // Returns the framed record's length.
  size_t seal(const char* plain, size_t size, char* out) {
    std::memcpy(out, header_of(size).data(), kHeaderBytes);
    if (encrypt(out + kHeaderBytes, kTagBytes, plain, size, nullptr, 0, nonce_of(count++).data(), key) != 0) {
      throw std::runtime_error("libaegis could not encrypt a record");
    }
    return kHeaderBytes + size + kTagBytes;
  }

  Encrypt encrypt;
  const char* key;
  uint64_t count;
};

// Returns how much went out before the deadline or an error, which the caller's own send will meet again.
size_t send_until(int socket, const char* data, size_t size, Clock::time_point deadline) {
  size_t done = 0;
  while (done < size) {
    const ssize_t sent = send(socket, data + done, size - done, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && errno != EAGAIN) break;
    if ((done += static_cast<size_t>(std::max<ssize_t>(sent, 0))) == size) break;
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()).count();
    pollfd writable{socket, POLLOUT, 0};
    if (left <= 0 || poll(&writable, 1, static_cast<int>(left)) <= 0) break;
  }
  return done;
}

}  // namespace

PyObject* send_records(PyObject* arguments) {
  int socket, milliseconds;
  unsigned long long function, count;
  PyObject *key_object, *plain_object, *buffer_object;
  Py_ssize_t record_argument, waiting_argument;
  checked(PyArg_ParseTuple(arguments, "i(KOK)OnOni", &socket, &function, &key_object, &count, &plain_object,
                           &record_argument, &buffer_object, &waiting_argument, &milliseconds));
  const Buffer key(key_object, PyBUF_SIMPLE), plain(plain_object, PyBUF_SIMPLE);
  const Buffer buffer(buffer_object, PyBUF_WRITABLE);
  const auto record = static_cast<size_t>(record_argument), waiting = static_cast<size_t>(waiting_argument);
  if (!function || key.size() != kKeyBytes || record_argument <= 0 || record > INT32_MAX ||
      waiting > buffer.size() || record + kHeaderBytes + kTagBytes > buffer.size() - waiting) {
    throw std::invalid_argument("the key, the record's length and the buffer do not fit each other");
  }

  Sealer sealer{reinterpret_cast<Encrypt>(function), key.data(), count};
  size_t sealed = 0, sent = 0, start = 0, end = waiting;
  python::without_gil([&] {
    const auto deadline = Clock::now() + std::chrono::milliseconds(milliseconds);
    while (sealed < plain.size()) {
      const size_t size = std::min(record, plain.size() - sealed);
      end += sealer.seal(plain.data() + sealed, size, buffer.data() + end);
      sealed += size;
      sent += start = send_until(socket, buffer.data(), end, deadline);
      if (start < end) return;
      start = end = 0;
    }
  });
  return Py_BuildValue("kkkk", sealed, sent, start, end);
}

PyObject* open_records(PyObject* arguments) {
  unsigned long long function, count;
  PyObject *key_object, *sealed_object, *out_object;
  Py_ssize_t record_argument;
  checked(PyArg_ParseTuple(arguments, "(KOK)OnO", &function, &key_object, &count, &sealed_object,
                           &record_argument, &out_object));
  const Buffer key(key_object, PyBUF_SIMPLE), sealed(sealed_object, PyBUF_SIMPLE),
      out(out_object, PyBUF_WRITABLE);
  const auto record = static_cast<size_t>(record_argument);
  if (!function || key.size() != kKeyBytes || record_argument <= 0 || record > INT32_MAX ||
      sealed.size() < out.size() + (out.size() + record - 1) / record * (kHeaderBytes + kTagBytes)) {
    throw std::invalid_argument("the key, the record's length and the buffers do not fit each other");
  }

  const auto decrypt = reinterpret_cast<Decrypt>(function);
  bool is_sound = true;
  python::without_gil([&] {
    const char* next = sealed.data();
    for (size_t done = 0; is_sound && done < out.size(); done += record) {
      const size_t size = std::min(record, out.size() - done);
      is_sound = std::memcmp(next, header_of(size).data(), kHeaderBytes) == 0 &&
                 decrypt(out.data() + done, next + kHeaderBytes, size + kTagBytes, kTagBytes, nullptr, 0,
                         nonce_of(count++).data(), key.data()) == 0;
      next += kHeaderBytes + size + kTagBytes;
    }
  });
  return PyBool_FromLong(is_sound);
}

PyObject* has_room(PyObject* arguments) {
  pollfd writable{-1, POLLOUT, 0};
  checked(PyArg_ParseTuple(arguments, "i", &writable.fd));
  return PyBool_FromLong(poll(&writable, 1, 0) != 0);
}

PyObject* receive(PyObject* arguments) {
  int socket;
  PyObject* out_object;
  checked(PyArg_ParseTuple(arguments, "iO", &socket, &out_object));
  const Buffer out(out_object, PyBUF_WRITABLE);
  char ahead[4096];
  ssize_t count = 0, more = 0;
  int error = 0;
  python::without_gil([&] {
    const bool is_wanted = out.size() > 0;
    if (is_wanted) count = recv(socket, out.data(), out.size(), MSG_WAITALL);
    if (count == static_cast<ssize_t>(out.size()))
      more = recv(socket, ahead, sizeof ahead, is_wanted ? MSG_DONTWAIT : 0);
    error = count < 0 || (more < 0 && !is_wanted) ? errno : 0;
  });
  if (error) {
    errno = error == EINTR ? EAGAIN : error;
    return PyErr_SetFromErrno(PyExc_OSError);
  }
  return Py_BuildValue("nN", count, PyBytes_FromStringAndSize(ahead, std::max<ssize_t>(more, 0)));
}

}  // namespace p2psync::records
