from homeserve.kinds.embedding.embedder.main import main

main()
