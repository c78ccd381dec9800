# Writes OUTPUT, a C++ file holding the text of each of FILES (comma-separated, relative to ROOT).
string(REPLACE "," ";" FILES "${FILES}")
set(entries "")
foreach(name IN LISTS FILES)
  file(READ "${ROOT}/${name}" text)
  string(APPEND entries "{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()
file(WRITE "${OUTPUT}" "#include \"cuda/compiler.h\"
std::span<const convtune::SourceFile> convtune::kernel_sources() {
  static constexpr SourceFile files[] = {${entries}};
  return files;
}
")
