from homeserve.engine.worker.main import main

main()
