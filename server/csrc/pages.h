// Zeroed memory straight from the system: taken only when touched, and given back when freed.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>

namespace graft::GRAFT_VARIANT {

class Pages {
 public:
  explicit Pages(size_t bytes) : bytes_(bytes) {
    mapping_ = mmap(nullptr, bytes + kHuge, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (mapping_ == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    // Whole huge pages only, so that a small matrix does not occupy a large page.
    if (bytes >= kHuge) madvise(data(), bytes / kHuge * kHuge, MADV_HUGEPAGE);
#endif
  }
  Pages(const Pages&) = delete;
  ~Pages() { munmap(mapping_, bytes_ + kHuge); }

  std::byte* data() const {
    return reinterpret_cast<std::byte*>((reinterpret_cast<uintptr_t>(mapping_) + kHuge - 1) / kHuge * kHuge);
  }
  size_t size() const { return bytes_; }

 private:
  static constexpr size_t kHuge = 2 << 20;
  size_t bytes_;
  void* mapping_;
};

}  // namespace graft::GRAFT_VARIANT
