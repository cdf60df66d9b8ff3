// An exception that several threads hold is freed by the last to let go. The count that orders this
// lies in libstdc++, so ThreadSanitizer takes it for a race. To match that with tsan.supp it stops
// the thread while it reads debug information, which can take longer than a test's timeouts. So the
// linker sends the calls that free an exception here, where its accesses are not checked.

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names
extern "C" {

void AnnotateIgnoreWritesBegin(const char* file, int line);
void AnnotateIgnoreWritesEnd(const char* file, int line);

void __real___cxa_end_catch();
void __wrap___cxa_end_catch() {
  AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  __real___cxa_end_catch();
  AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
}

// std::exception_ptr::_M_release
void __real__ZNSt15__exception_ptr13exception_ptr10_M_releaseEv(void* pointer);
void __wrap__ZNSt15__exception_ptr13exception_ptr10_M_releaseEv(void* pointer) {
  AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  __real__ZNSt15__exception_ptr13exception_ptr10_M_releaseEv(pointer);
  AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
}

// std::runtime_error::~runtime_error, since copies of an error share their text in the same way.
void __real__ZNSt13runtime_errorD2Ev(void* error);
void __wrap__ZNSt13runtime_errorD2Ev(void* error) {
  AnnotateIgnoreWritesBegin(__FILE__, __LINE__);
  __real__ZNSt13runtime_errorD2Ev(error);
  AnnotateIgnoreWritesEnd(__FILE__, __LINE__);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
