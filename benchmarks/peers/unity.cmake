# llama-server compiles fastest several files at a time, but these clash with their neighbours.
cmake_language(
    DEFER CALL set_source_files_properties common/json.cpp common/chat-tts-norm.cpp
    DIRECTORY common PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
)
