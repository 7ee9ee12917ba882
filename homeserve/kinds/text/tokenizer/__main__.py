from homeserve.kinds.text.tokenizer.main import main

main()
