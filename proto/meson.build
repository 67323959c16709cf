protoc = find_program('protoc-c', 'protoc')
proto_sources = []
proto_headers = []
foreach name : ['graph', 'artifact', 'protocol', 'record']
  generated = custom_target(
    input: name + '.proto',
    output: [name + '.pb-c.c', name + '.pb-c.h'],
    depend_files: ['graph.proto', 'artifact.proto'],
    command: [protoc, '--proto_path=@CURRENT_SOURCE_DIR@', '--c_out=@OUTDIR@', '@INPUT@'],
  )
  proto_sources += generated
  proto_headers += generated[1]
endforeach
