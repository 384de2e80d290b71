// Writes llama.cpp's logits for every position of some windows of tokens.
//
//     llama_logits MODEL.gguf TOKENS_IN_A_WINDOW <int32 tokens >float32 logits

#include <llama.h>

#include <cstdio>
#include <cstdlib>
#include <vector>

int main(int count, char** arguments) {
  if (count != 3) return 2;
  std::vector<llama_token> window(std::atoi(arguments[2]));
  const int length = window.size();
  ggml_backend_load_all();
  llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
  if (!model) return 1;
  llama_context_params options = llama_context_default_params();
  options.n_ctx = options.n_batch = length;
  options.n_ubatch = 16;  // A larger batch would go to BLAS in floats, as no decoded token does.
  options.n_threads = options.n_threads_batch = 1;
  llama_context* context = llama_init_from_model(model, options);
  if (!context) return 1;
  const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
  std::vector<int8_t> wanted(length, 1);
  while (std::fread(window.data(), sizeof(llama_token), length, stdin) == window.size()) {
    llama_memory_clear(llama_get_memory(context), true);
    llama_batch batch = llama_batch_get_one(window.data(), length);
    batch.logits = wanted.data();
    if (llama_decode(context, batch)) return 1;
    for (int place = 0; place < length; ++place) {
      std::fwrite(llama_get_logits_ith(context, place), sizeof(float), vocabulary, stdout);
    }
  }
}
