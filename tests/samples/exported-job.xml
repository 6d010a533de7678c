<?xml version="1.0" encoding="utf-8"?>
<Job Version="3.000" Id="812" Name="Wing loads" State="Finished" Owner="LAB\ann" Progress="100"
     SubmitTime="3/14/2031 9:26:53 AM" Priority="AboveNormal" ExpandedPriority="3000" IsExclusive="false"
     UnitType="Core" MinCores="2" MaxCores="16" AutoCalculateMin="false" AutoCalculateMax="true"
     RuntimeSeconds="7200" SoftwareLicense="solver:2" xmlns="http://schemas.microsoft.com/HPCS2008R2/scheduler/">
  <Dependencies>
    <Parent GroupId="31"><Child GroupId="32" /></Parent>
    <Parent GroupId="32"><Child GroupId="33" /></Parent>
  </Dependencies>
  <EnvironmentVariables>
    <Variable><Name>WING</Name><Value>left outer</Value></Variable>
  </EnvironmentVariables>
  <Tasks>
    <Task Id="3" GroupId="33" Name="report" State="Finished" ExitCode="0" CommandLine="report --all" />
    <Task Id="1" GroupId="31" Name="mesh" State="Finished" CommandLine="mesh %WING% &gt; mesh.log" />
    <Task Id="2" GroupId="32" Name="solve" Type="ParametricSweep" StartValue="1" EndValue="12" IncrementValue="1"
          UnitType="Core" MinCores="2" MaxCores="4" CommandLine="solve case-*.in" />
  </Tasks>
</Job>
