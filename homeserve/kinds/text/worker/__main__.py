from homeserve.kinds.text.worker.main import main

main()
