cmocka = dependency('cmocka')
foreach name : ['algebra', 'formats', 'verify']
  test(name, executable('test_' + name, 'test_' + name + '.c', dependencies: [compiler, cmocka]))
endforeach
