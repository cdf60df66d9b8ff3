// CMake can share a precompiled header only from a target with a source file.
int main() { return 0; }
