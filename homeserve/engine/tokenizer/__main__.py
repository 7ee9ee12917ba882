from homeserve.engine.tokenizer.main import main

main()
