# What failed jobs print. Of the signs in one log the lowest `order` wins, and then the earliest.
# A pattern is matched in lower case and with no white space on either side, so that wrapped lines match too.

signs:
  - order: 1
    cause: device_oom
    patterns:
      - (cuda|hip|rocm|npu|xpu|hpu|mlu|musa|gpu|mps backend) (error:)?out of memory
      - (cuda|hip) (failure|error):?\d*['"(]?out of memory
      - (torch|cuda|xpu)\.outofmemoryerror(:|$)
      - cuda_error_out_of_memory|cudaerrormemoryallocation|hiperroroutofmemory
      - (cublas|cudnn|cusparse|hipblas|cufft)(_status)?_alloc_failed|miopenstatusallocfailed
      - out_of_device_memory|acl_error_rt_memory_allocation
      - failed to cuda (calloc|malloc)
      - resource_exhausted:.{0,80}?(out of memory|allocat)
      - triton error \[\w+\]:(code:2,messs?age:)? out of memory
  - order: 1
    cause: host_oom
    patterns:
      - defaultcpuallocator:(can't allocate|not enough) memory
      - (?<!failed with error)cannot allocate memory(?!in static tls)
      - detected \d+ oom[-_]kill event|(been|was|reason:|status:) oom-?killed|out of memory:kill(ed)? process|invoked oom-killer
      - state[=:]out_of_memory|task\d+(-\d+)?:out of memory|exceeded (job|step) memory limit
      - std::bad_alloc|_?arraymemoryerror|(?<!outof)memoryerror
      - unable to allocate [\d.]+ [kmgt]ib for an array
      - (insufficient|out of) shared memory (\(shm\)|\.please)|unable to allocate shared memory
      - unable to write to file </torch_|killed by signal:bus error
      - due to the node running low on memory
  - order: 2
    cause: compile
    patterns:
      - backendcompilerfailed|inductorerror|loweringexception|cppcompileerror|invalidcxxcompiler
      - torch\._(dynamo|inductor)\.exc\.\w
      - compilationerror|compiletimeassertionfailure|outofresources:|out of resource:shared memory
      - ptxas (fatal|error)|nvcc fatal|nvrtc:error|error building extension|ninja:build stopped
      - failed to find c compiler|passmanager::run failed|no valid triton configs
  - order: 2
    cause: bad_setting
    patterns:
      - error:(unrecognized arguments|argument -|the following arguments are required|ambiguous option)
      - error:(no such option|invalid value for)|unrecognized options?:|unknown command line flag
      - some (specified arguments|keys) are not used by the hfargumentparser
      - (arguments|config)\.__init__\(\)got an unexpected keyword argument
      - could not override ['"]|configattributeerror|configkeyerror|unknown config key|could not consume arg
      - validation errors? for \w*config|check batch related parameters
      - (size|heads|layers|batch\w*).{0,40}?(must be|should be|is not|needs to be) divisible by
      - is not a valid optimizernames|misconfigurationexception
  - order: 3
    cause: unknown
    machine_fault: true
    patterns:
      - uncorrectable (ecc|nvlink) error|fallen off the bus|gpu is lost|nvrm:xid
      - devices? (is/are|is|are) busy or unavailable|cuda driver initialization failed
      - no space left on device|disk quota exceeded|stale file handle|\[errno 5\] input/output error
  - order: 3
    cause: killed
    machine_fault: true
    patterns:
      - due to (node failure|preemption)|state[=:]node_fail|error:node failure on
  - order: 5
    cause: killed
    patterns:
      - exit code[:=]?(-9|137)(?![1-9])|return code[:=]?-9|exit status (-9|137)
      - signal 9 \((sigkill|killed)\)|signal:?(sigkill|killed)|<signals\.sigkill|killed by signal 9
  # An exception that no sign explains has order 6.
  - order: 6
    cause: unknown
    patterns:
      - signal 11 \(sigsegv\)|exit code[:=]?-11(?![1-9])
  - order: 6
    cause: killed
    patterns:
      - due to time limit|task\d+(-\d+)?:killed|line\d+:\d+killed
  - order: 6
    cause: communication
    patterns:
      - collective operation timeout|watchdog got stuck|timed out waiting \d+ms for (recv|send)
      - rendezvous(timeout|connection)error|timed out after \d+ seconds waiting for clients
      - client socket has (timed out|failed to connect)|timed out initializing process group
  - order: 6
    cause: communication
    machine_fault: true
    patterns:
      - eaddrinuse|server socket has failed to (listen|bind)|net/ib:got (completion|async event)
  - order: 7
    cause: communication
    patterns:
      - "[nrhx]ccl (error|communicator was aborted)|nccl(system|internal|remote|unhandledcuda)error"
      - dist(backend|network|store)error|connection (closed|reset) by (remote )?peer
      - call to ibv_\w+ failed
      - gloo/transport|remote process exited|hccl function error|hccl.{0,30}?timeout
  - order: 8
    cause: killed
    patterns:
      - exit code[:=]?(-15|143)|got signal:?15|signal 15 \(sigterm\)|cancelled at \d

# Figures in an out-of-memory message. SIZE is a number with a unit, and the first pattern that matches wins.
figures:
  requested:
    - tried to allocate (more than )?SIZE
    - (unable|failed|trying|attempting) to (allocate|mmap|cuda calloc( async)?) SIZE
  capacity:
    - SIZE allowed
    - max allowed:SIZE
    - total capaci?ty of SIZE
    - SIZE total capacity
  allocated:
    - SIZE (is allocated by pytorch|already allocated)
    - mps allocated:SIZE
