from homeserve.engine.embedder.main import main

main()
